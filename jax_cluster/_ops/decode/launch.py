"""Decoding as a `Launch`, on the kernel or on XLA. It has no gradient."""

import functools
from typing import NoReturn

import jax

from jax_cluster._cache.operands import layered
from jax_cluster._ops.decode import reference
from jax_cluster._ops.decode.kernel import call
from jax_cluster._ops.decode.operands import Operands, Options, Results, axes, is_empty
from jax_cluster._runtime import guard
from jax_cluster._runtime.dispatch import Implementation
from jax_cluster._runtime.launch import Launch

_LAUNCH = Launch(
    kernel=call.decode,
    definition=reference.decode,
    operand_axes=axes,
    result_axes=axes,
    per_example=("query", "key", "value", "k", "v"),
)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def run(
    operation: str, options: Options, implementation: Implementation, on_kernel: bool, x: Operands
) -> Results:
    @jax.custom_jvp
    def decode(x: Operands) -> Results:
        if is_empty(x, options):
            return reference.without_keys(x, options)
        if on_kernel:
            return _LAUNCH(guard.guarded(x, operation, implementation), options)
        return _LAUNCH.on_xla(x, options)

    decode.defjvp(_refuse_gradient)
    results = decode(layered(x))
    written = () if x.key is None else jax.tree.map(lambda pool: pool.reshape(x.k.shape), results[2:])
    return Results(results.output, results.residual, *written)


def _refuse_gradient(primals: tuple[Operands], tangents: tuple[Operands]) -> NoReturn:
    raise TypeError("decoding has no gradient; to train, use jax_cluster.dot_product_attention")
