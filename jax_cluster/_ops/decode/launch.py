"""Decoding as a `Launch`, on one of its two kernels or on XLA. It has no gradient."""

import dataclasses
import functools
from typing import NoReturn

import jax

from jax_cluster._cache import pools
from jax_cluster._cache.operands import layered
from jax_cluster._ops.decode import reference
from jax_cluster._ops.decode.kernel import call as xqa
from jax_cluster._ops.decode.operands import Operands, Options, Results, axes, is_empty, operation_of
from jax_cluster._runtime import guard
from jax_cluster._runtime.arguments import symbolic_obstacle
from jax_cluster._runtime.dispatch import CUDA, PALLAS, XLA, Implementation, choose
from jax_cluster._runtime.hardware import target_device
from jax_cluster._runtime.launch import Launch, has_several_auto_devices

_PAGED_FROM_ROWS = 64  # Of a key head. With fewer, memory is the bound, and XQA reads it faster.
_XQA_BYTES_PER_SECOND = 3.4e12  # Of a 16-bit cache with that many rows, where memory is faster (an H200).


# The Pallas kernel is imported on first use, so that `import jax_cluster` outlives a change in Pallas.
def decode_paged(x: Operands, options: Options) -> Results:
    from jax_cluster._ops.decode.kernel.paged import call

    return call.decode(x, options)


def _paged_obstacle(x: Operands, options: Options) -> str | None:
    from jax_cluster._ops.decode.kernel.paged import plan

    return plan.obstacle(x, options)


def _takes_paged_kernel(x: Operands, options: Options) -> bool:
    if not xqa.covers(x):
        return True
    rows = x.query.shape[1] * x.query.shape[2] // pools.kv_heads_of(x.k, options.layout)
    if rows < _PAGED_FROM_ROWS or (rows == _PAGED_FROM_ROWS and _xqa_keeps_up_with_memory(x, options)):
        return False
    return not PALLAS.software_obstacle() and not _paged_obstacle(x, options)


def _xqa_keeps_up_with_memory(x: Operands, options: Options) -> bool:
    """It does on an H100, unless all that the call can read fits in L2."""
    if options.num_splits is not None:  # Then the size of the batch must not change a result's last bit.
        return False
    device, capacity = target_device(), pools.capacity_of(x.k, options.layout, x.page_table)
    token_bytes = 2 * pools.kv_heads_of(x.k, options.layout) * x.k.shape[-1] * x.k.dtype.itemsize
    return (
        x.k.dtype.itemsize == 2
        and device.memory_bandwidth < _XQA_BYTES_PER_SECOND
        and len(x.query) * capacity * token_bytes > device.l2_bytes
        and not (CUDA.software_obstacle() or xqa.obstacle(x, options))
    )


_XQA: Launch[Operands, Options, Results] = Launch(
    kernel=xqa.decode,
    definition=reference.decode,
    operand_axes=axes,
    result_axes=axes,
    per_example=("query", "key", "value", "joined", "k", "v"),
    on_shard=lambda x, options: _XQA(x._replace(joined=None), options),  # A device has only some heads.
)
_PAGED = dataclasses.replace(_XQA, kernel=decode_paged, on_shard=None)


def decode(options: Options, implementation: Implementation, x: Operands) -> Results:
    is_planned = not symbolic_obstacle(x) and not is_empty(x, options)
    launch, backend, obstacle = _XQA, CUDA, xqa.obstacle
    if is_planned and _takes_paged_kernel(x, options):
        launch, backend, obstacle = _PAGED, PALLAS, _paged_obstacle
    kernel = backend.unless(
        lambda: None if is_empty(x, options) else symbolic_obstacle(x) or obstacle(x, options)
    )
    on_kernel = choose(operation_of(x), implementation, [kernel, XLA]) == "kernel"
    if not on_kernel or launch is not _XQA or has_several_auto_devices(x):  # It would steer their shardings.
        x = x._replace(joined=None)
    return _run(options, implementation, launch if on_kernel else None, x)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _run(options: Options, implementation: Implementation, kernel: Launch | None, x: Operands) -> Results:
    @jax.custom_jvp
    def decode(x: Operands) -> Results:
        if is_empty(x, options):
            return reference.without_keys(x, options)
        if kernel:
            return kernel(guard.guarded(x, operation_of(x), implementation), options)
        return _XQA.on_xla(x, options)

    decode.defjvp(_refuse_gradient)
    results = decode(layered(x))
    written = () if x.key is None else jax.tree.map(lambda pool: pool.reshape(x.k.shape), results[2:])
    return Results(results.output, results.residual, *written)


def _refuse_gradient(primals: tuple[Operands], tangents: tuple[Operands]) -> NoReturn:
    raise TypeError("decoding has no gradient; to train, use jax_cluster.dot_product_attention")
