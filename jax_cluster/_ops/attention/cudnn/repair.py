"""Computes chosen rows by the definition, a block at a time. With none chosen, the loops never run."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jax_cluster._ops.attention import reference
from jax_cluster._ops.attention.operands import Operands, Options

_BLOCK_ROWS = 128


def forward(
    x: Operands, options: Options, rows: jax.Array, output: jax.Array, residual: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Replaces the results of each block that has one of `rows`, which is boolean [B, N, T]."""
    blocks = _blocks_with(rows)

    def redo(index: jax.Array, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        example, block = jnp.divmod(index, blocks.shape[1])
        start = _start(x, block)
        new_output, new_residual = reference.attention(*_block(x, options, example, start))
        return (
            lax.dynamic_update_slice(results[0], new_output, (example, start, 0, 0)),
            lax.dynamic_update_slice(results[1], new_residual, (example, 0, start)),
        )

    return _for_each(blocks.ravel(), redo, (output, residual))


def backward(
    x: Operands,
    options: Options,
    rows: jax.Array,
    d_output: jax.Array,
    d_residual: jax.Array | None,
    gradients: list[jax.Array],
) -> list[jax.Array]:
    """Adds the share of `rows` to the gradients of query, key, value and, if there is a fourth, the bias."""
    blocks, size = _blocks_with(rows), _block_rows(x)

    def shares(example: jax.Array, block: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        start = _start(x, block)
        part, part_options = _block(x, options, example, start)
        is_own = start + jnp.arange(size) >= block * size  # The last block overlaps the one before.
        counts = _slice(rows, example, start, size, axis=2) & is_own[None, None]
        cotangents = (
            jnp.where(counts.mT[..., None], _slice(d_output, example, start, size, axis=1), 0),
            jnp.where(counts, 0.0 if d_residual is None else _slice(d_residual, example, start, size, 2), 0),
        )

        def attend(*inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
            return reference.attention(Operands(*inputs, *part[len(inputs) :]), part_options)

        _, pull_back = jax.vjp(attend, *jax.tree.map(_wide, part[: len(gradients)]))
        return start, list(pull_back(tuple(map(_wide, cotangents))))

    def redo_example(example: jax.Array, whole_batch: list[jax.Array]) -> list[jax.Array]:
        def add_block(block: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            start, (d_query, d_key, d_value, *d_bias) = shares(example, block)
            return [
                _add_at(sums[0], d_query, (0, start, 0, 0)),
                sums[1] + d_key,
                sums[2] + d_value,
                *(_add_at(sums[3], share, (example, 0, start, 0)) for share in d_bias),
            ]

        own = [_wide(gradient[example][None]) for gradient in whole_batch[:3]]
        sums = _for_each(blocks[example], add_block, own + whole_batch[3:])
        return [
            gradient.at[example].set(new[0].astype(gradient.dtype))
            for gradient, new in zip(whole_batch[:3], sums[:3], strict=True)
        ] + sums[3:]

    return _for_each(blocks.any(axis=1), redo_example, gradients)


def _for_each[State](chosen: jax.Array, step: Callable[[jax.Array, State], State], state: State) -> State:
    """Takes a step for each index at which `chosen` is true."""
    indices = jnp.arange(len(chosen))

    def first_after(index: jax.Array | int) -> jax.Array:
        return jnp.where(chosen & (indices > index), indices, len(chosen)).min()

    return lax.while_loop(
        lambda carry: carry[0] < len(chosen),
        lambda carry: (first_after(carry[0]), jax.tree.map(_row_major, step(*carry))),
        (first_after(-1), state),
    )[1]


def _blocks_with(rows: jax.Array) -> jax.Array:
    """Boolean [B, blocks]."""
    B, N, T = rows.shape
    whole = jnp.pad(rows, ((0, 0), (0, 0), (0, -T % _BLOCK_ROWS)))
    return whole.reshape(B, N, -1, _BLOCK_ROWS).any(axis=(1, 3))


def _block_rows(x: Operands) -> int:
    return min(_BLOCK_ROWS, x.query.shape[1])


def _start(x: Operands, block: jax.Array) -> jax.Array:
    return jnp.minimum(block * _block_rows(x), x.query.shape[1] - _block_rows(x))


def _block(x: Operands, options: Options, example: jax.Array, start: jax.Array) -> tuple[Operands, Options]:
    """The call of one example's queries from `start`."""
    size, query_axes = _block_rows(x), {"query": 1, "query_segments": 1, "bias": 2, "mask": 2}
    if options.band is not None:
        x = x._replace(band=jnp.array([options.band], jnp.int32))
    part = Operands(
        **{
            name: _slice(array, example, start, size, query_axes.get(name))
            for name, array in x.given().items()
        }
    )
    assert part.band is not None
    lengths = None if part.query_lengths is None else (part.query_lengths - start).clip(0, size)
    return part._replace(band=part.band + start, query_lengths=lengths), dataclasses.replace(
        options, band=None
    )


def _slice(x: jax.Array, example: jax.Array, start: jax.Array, size: int, axis: int | None) -> jax.Array:
    """Dynamic slices clamp their starts, so an axis that is broadcast stays so."""
    starts = [example, *(start if i == axis else 0 for i in range(1, x.ndim))]
    sizes = [1, *(min(size, x.shape[i]) if i == axis else x.shape[i] for i in range(1, x.ndim))]
    return _row_major(lax.dynamic_slice(x, starts, sizes))


def _add_at(gradient: jax.Array, part: jax.Array, starts: tuple[jax.Array | int, ...]) -> jax.Array:
    added = _wide(lax.dynamic_slice(gradient, starts, part.shape)) + part
    return lax.dynamic_update_slice(gradient, added.astype(gradient.dtype), starts)


def _row_major(x: jax.Array) -> jax.Array:
    """XLA would lay whole arrays out to suit a loop's products, and transpose them even if it never runs."""
    return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)
