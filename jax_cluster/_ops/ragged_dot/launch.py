"""A grouped product of either form as a `Launch`, on the kernels or on XLA."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_cluster._ops.matmul import reference as dense
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.operands import whole_blocks
from jax_cluster._ops.ragged_dot import reference
from jax_cluster._ops.ragged_dot.groups import Groups
from jax_cluster._ops.ragged_dot.operands import Factors, Operands, Options, Results, tuning_keys
from jax_cluster._runtime.launch import Devices, Launch
from jax_cluster._runtime.transforms.signature import AxesTable, per_example
from jax_cluster._runtime.tuning.tunable import Tunable


def multiply(factors: Factors, groups: Groups, options: Options, sources: jax.Array | None = None) -> Results:
    """It has no derivative: see `vjp.product`. Beside a 16-bit factor, the other may be a float32 cotangent."""
    if sources is not None and factors.is_quantized:  # The kernel's gather fills tiles of one panel.
        take = jax.vmap(lambda a, rows: a.at[:, rows].get(mode="promise_in_bounds"))
        factors, sources = factors._replace(a=take(per_example(factors.a, len(sources)), sources)), None
    row_numbers = jnp.arange(factors.a.shape[2] if sources is None else sources.shape[1], dtype=jnp.int32)[
        None
    ]
    return _launch(options)(Operands(factors, groups, row_numbers, sources), options)


# The kernels are imported on first use, so that `import jax_cluster` outlives a change in Pallas.
def ragged_dot_kernel(operands: Operands, options: Options) -> Results:
    from jax_cluster._ops.ragged_dot.kernel import call

    return call.run(operands, options)


def _tuning_candidates(operands: Operands, options: Options) -> tuple[MatmulConfig, ...]:
    from jax_cluster._ops.ragged_dot.kernel import call

    return call.tuning_candidates(operands, options)


def _across_devices(x: Operands, options: Options, devices: Devices) -> Results:
    """Where devices share out the contracted axis, the bias and the rounding wait for the sum of their parts."""
    assert options.activation is None, "only `moe_mlp` has one, and it launches on each device's own shards"
    wide = dataclasses.replace(options, out_dtype=dense.accumulator_dtype(options.out_dtype))
    sums = devices.sum(_launch(options)(x._replace(factors=x.factors._replace(bias=None)), wide).out)
    if x.factors.bias is not None:
        group_of_row = x.own_groups.of_rows(sums.shape[2])
        bias, group_of_row = (per_example(array, x.batch) for array in (x.factors.bias, group_of_row))
        sums += jnp.take_along_axis(bias, group_of_row[..., None], 1, "fill", 0)[:, None].astype(sums.dtype)
    return Results(sums.astype(options.out_dtype))


def _factor_axes(operands: Operands, options: Options) -> dict[str, str]:
    if options.transpose_a:
        return {"a": "batch one contracted row", "b": "batch one contracted column"}
    b = "batch expert " + ("column contracted" if options.transpose_b else "contracted column")
    a, bias = f"batch one {'row' if operands.sources is None else 'source'} contracted", "batch expert column"
    return {"a": a, "b": b, "a2": a, "b2": b, "bias": bias, "bias2": bias}


def _operand_axes(operands: Operands, options: Options) -> AxesTable:
    factors, ragged = _factor_axes(operands, options), "contracted" if options.transpose_a else "row"
    groups = dict.fromkeys(Groups._fields, "batch expert")
    return {"factors": factors, "groups": groups, "row_numbers": f"batch {ragged}", "sources": "batch row"}


def _result_axes(operands: Operands, options: Options) -> AxesTable:
    return dict.fromkeys(Results._fields, f"batch {'expert' if options.transpose_a else 'one'} row column")


def _launch(options: Options) -> Launch[Operands, Options, Results]:
    return _LAUNCHES[options.on_kernel, options.transpose_a]


_ON_KERNEL: Launch[Operands, Options, Results] = Launch(
    kernel=ragged_dot_kernel,
    definition=reference.definition,
    operand_axes=_operand_axes,
    result_axes=_result_axes,
    across_devices=_across_devices,
    tunable=Tunable("ragged_dot", MatmulConfig, _tuning_candidates, tuning_keys),
    units=lambda x, options: whole_blocks(x.factors, _factor_axes(x, options)),
)
# The fallback is a launch too. Left to itself on a mesh, XLA would gather the weights for the definition's loop.
_ON_XLA = dataclasses.replace(
    _ON_KERNEL, kernel=reference.definition, tunable=None, exports_kernel=False, takes_64_bits=True
)
# The weights, or their gradient, stay where they are.
_LAUNCHES = {
    (launch is _ON_KERNEL, is_contraction): dataclasses.replace(
        launch, anchors=("out", "starts") if is_contraction else ("b",)
    )
    for launch in (_ON_KERNEL, _ON_XLA)
    for is_contraction in (False, True)
}
