"""The definition of the grouped products in plain JAX. It is also the fallback.

It walks over each group's rows a tile at a time, so neither its work nor its memory is G times a dense product's.
Other groups' rows are replaced by zeros, and not multiplied by them, which keeps a NaN within its group.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cluster._ops.matmul import reference as dense
from jax_cluster._ops.quantize.array import Quantized, real, transposed
from jax_cluster._ops.ragged_dot.groups import Groups
from jax_cluster._ops.ragged_dot.operands import (
    ROW_FACTORS,
    Factors,
    Operands,
    Options,
    Results,
    result_shape,
)
from jax_cluster._runtime.arguments import is_symbolic
from jax_cluster._runtime.promotion import standard_promotion

_LEAST_TILE, _TILE_FOR_ANY_SIZE = 16, 256


@standard_promotion()
def definition(x: Operands, options: Options) -> Results:
    """What one launch of a kernel computes."""
    batch, *shape = result_shape(x, options)
    kept = (
        [] if options.preactivation_dtype is None else [options.preactivation_dtype] * (1 + x.factors.gated)
    )
    blank = Results(*(jnp.zeros((1, *shape), dtype) for dtype in (options.out_dtype, *kept)))

    def example(index: int | jax.Array) -> Results:
        if 0 in (*shape, x.groups.number, x.row_numbers.size):
            return blank
        own = lambda array: lax.dynamic_index_in_dim(array, index // (batch // len(array)))
        factors, groups = jax.tree.map(own, (x.factors, x.own_groups))
        if isinstance(factors.a, Quantized):
            factors = factors._replace(a=real(factors.a, jnp.float32))
        if x.sources is not None:
            factors = factors._replace(a=factors.a.at[:, :, own(x.sources)[0]].get(mode="promise_in_bounds"))
        return (_ragged_contraction if options.transpose_a else _ragged_rows)(factors, groups, blank, options)

    if batch == 1:
        return example(0)
    return jax.tree.map(lambda results: results[:, 0], lax.map(example, jnp.arange(batch)))


def _ragged_rows(x: Factors, groups: Groups, blank: Results, options: Options) -> Results:
    def store_tile(group: jax.Array, tile: _Tile, results: Results) -> Results:
        of_group = lambda array: lax.dynamic_index_in_dim(array, group, 1)
        given = {name: array for name, array in x._asdict().items() if array is not None}
        own = Factors(
            **{
                name: tile.read(array) if name in ROW_FACTORS else jax.tree.map(of_group, array)
                for name, array in given.items()
            }
        )
        product = functools.partial(_product_with_weights, options=options)
        branches = [product(own.a, own.b)]
        if own.b2 is not None:
            second = product(own.a if own.a2 is None else own.a2, own.b2)
            branches = [*branches, second] if own.gated else [branches[0] + second]
        return jax.tree.map(tile.write, results, dense.epilogue(branches, own, options))

    def store_group(group: jax.Array, results: Results) -> Results:
        return _over_tiles(groups, group, x.a.shape[2], functools.partial(store_tile, group), results)

    return lax.fori_loop(0, groups.number, store_group, blank)


def _ragged_contraction(x: Factors, groups: Groups, blank: Results, options: Options) -> Results:
    def add_tile(tile: _Tile, sums: jax.Array) -> jax.Array:
        return sums + _product(tile.read(x.a).mT, tile.read(x.b), options)[0, 0]

    def of_group(group: jax.Array) -> jax.Array:
        zeros = jnp.zeros(blank.out.shape[2:], _sum_dtype(x.a, x.b, options))
        return _over_tiles(groups, group, x.a.shape[2], add_tile, zeros).astype(options.out_dtype)

    return Results(lax.map(of_group, jnp.arange(groups.number))[None])


class _Tile:
    """Up to `height` rows from `start`, before `end`, of `[1, 1, rows, columns]` arrays."""

    def __init__(self, start: jax.Array, end: jax.Array, height: int, rows: int) -> None:
        self._first, self._height = jnp.minimum(start, rows - height), height
        row = self._first + jnp.arange(height, dtype=jnp.int32)[:, None]
        self._is_own = (start <= row) & (row < end)

    def read(self, x: jax.Array) -> jax.Array:
        return jnp.where(self._is_own, self._window(x), jnp.zeros((), x.dtype))

    def write(self, x: jax.Array, values: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(
            x, jnp.where(self._is_own, values, self._window(x)), self._first, 2
        )

    def _window(self, x: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self._first, self._height, 2)


def _over_tiles[Carry](
    groups: Groups, group: jax.Array, rows: int, body: Callable[[_Tile, Carry], Carry], initial: Carry
) -> Carry:
    start, end = groups.starts[0, group], groups.ends[0, group]
    wanted = (
        _TILE_FOR_ANY_SIZE if is_symbolic(rows, groups.number) else max(rows // groups.number, _LEAST_TILE)
    )
    height = jax.core.min_dim(wanted, rows)
    step = lambda index, carry: body(_Tile(start + index * height, end, height, rows), carry)
    return lax.fori_loop(jnp.int32(0), -((start - end) // height), step, initial)


def _sum_dtype(a: jax.Array, b: jax.Array, options: Options) -> np.dtype:
    return jnp.result_type(*map(dense.accumulator_dtype, (a.dtype, b.dtype, options.out_dtype)))


def _product_with_weights(a: jax.Array, b: jax.Array, options: Options) -> jax.Array:
    a, b = dense.dequantized(a, transposed(b) if options.transpose_b else b)
    return _product(a, b, options)


def _product(a: jax.Array, b: jax.Array, options: Options) -> jax.Array:
    dtype = _sum_dtype(a, b, options)
    if options.precision is None and a.dtype == b.dtype and dtype == dense.accumulator_dtype(a.dtype):
        return dense.product(a, b)
    return jnp.matmul(a.astype(dtype), b.astype(dtype), precision=options.precision)
