"""A recipe's quantising as a `Launch`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_cluster._ops.quantize import float8
from jax_cluster._ops.quantize.array import Quantized
from jax_cluster._ops.quantize.float8 import BLOCK, Operands, Options, Results
from jax_cluster._runtime.launch import Launch


class BothWays(NamedTuple):
    """Each has its blocks of scales along its last axis."""

    plain: Quantized | None
    transposed: Quantized | None


def both_ways(
    x: jax.Array, wanted: tuple[bool, bool], *, in_blocks: bool, is_square: bool, on_kernel: bool
) -> BothWays:
    """Of `[batch, group, R, C]` matrices. Unless `in_blocks`, XLA first finds a scale for each whole row."""
    if not any(wanted):
        return BothWays(None, None)
    given = [
        float8.scale_for(jnp.abs(x).max(axis, initial=0).astype(jnp.float32))[:, :, None]
        if is_wanted and not in_blocks
        else None
        for axis, is_wanted in zip((3, 2), wanted, strict=True)
    ]
    options = Options(wanted=wanted, is_square=is_square and in_blocks)
    results = (_ON_KERNEL if on_kernel else _ON_XLA)(Operands(x, *given), options)

    def joined(values: jax.Array | None, own: jax.Array | None, known: jax.Array | None) -> Quantized | None:
        if values is None:
            return None
        scales = own if known is None else known
        assert scales is not None
        sizes = zip(values.shape[2:], (options.is_square, in_blocks), strict=True)
        block = tuple(
            BLOCK if has_blocks and _has_partial_block(length) else None for length, has_blocks in sizes
        )
        return Quantized.tree_unflatten(block, (values, scales.mT, None))

    return BothWays(joined(*results[:2], given[0]), joined(*results[2:], given[1]))


def _has_partial_block(length: int) -> bool:
    return jax.export.is_symbolic_dim(length) or bool(length % BLOCK)


# The kernel is imported on first use, so that `import jax_cluster` outlives a change in Pallas.
def quantize_kernel(x: Operands, options: Options) -> Results:
    from jax_cluster._ops.quantize.kernel import call

    return call.run(x, options)


def _units(x: Operands, options: Options) -> dict[str, int]:
    """No device may have a part of a block."""
    own = [is_wanted and scales is None for is_wanted, scales in zip(options.wanted, x[1:], strict=True)]
    axes = zip(("column", "row"), own, strict=True)
    return {axis: BLOCK for axis, has_blocks in axes if has_blocks or options.is_square}


_PLAIN, _TRANSPOSED = "batch group row column", "batch group column row"
_ON_KERNEL: Launch[Operands, Options, Results] = Launch(
    kernel=quantize_kernel,
    definition=float8.definition,
    operand_axes={
        "x": _PLAIN,
        "scales": "batch group one row",
        "transposed_scales": "batch group one column",
    },
    result_axes={
        "values": _PLAIN,
        "scales": _TRANSPOSED,
        "transposed_values": _TRANSPOSED,
        "transposed_scales": _PLAIN,
    },
    per_example=("x",),
    anchors=("x",),
    units=_units,
)
_ON_XLA = dataclasses.replace(_ON_KERNEL, kernel=float8.definition, exports_kernel=False, takes_64_bits=True)
