"""Ring attention (Liu et al., 2023): queries stay on their device while keys and values travel round."""

import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cluster._ops.attention import arguments, gradients, per_logit, reference, vjp
from jax_cluster._ops.attention.gradients import KeySums
from jax_cluster._ops.attention.operands import MASK_BLOCK, Operands, Options
from jax_cluster._ops.attention.score_steps import score_form
from jax_cluster._ops.attention.statistics import Statistics, lowest_max
from jax_cluster._runtime.dispatch import PALLAS, XLA, Implementation, choose
from jax_cluster._runtime.guard import guarded
from jax_cluster._runtime.promotion import standard_promotion
from jax_cluster._runtime.transforms.sharding import varying_alike

Attend = Callable[[Operands, Options], tuple[jax.Array, Statistics]]
_Index = int | jax.Array
_Keys = tuple[jax.Array, jax.Array, jax.Array | None]  # What travels: keys, values and segment ids.

_CHUNKS_PER_DEVICE = {"contiguous": 1, "zigzag": 2}
_PER_LOGIT = inspect.getfullargspec(per_logit.Call.with_options).kwonlyargs
_OPTIONS = inspect.getfullargspec(inspect.unwrap(arguments.normalize)).kwonlyargs + _PER_LOGIT
_LIKE_LOGITS = "bias", "mask", "score_operands", "mask_operands", "dropout_words"


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    axis_name: Hashable,
    **options: Any,
) -> jax.Array: ...
@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    return_residual: Literal[True],
    axis_name: Hashable,
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...
@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    return_residual: bool,
    axis_name: Hashable,
    **options: Any,
) -> Any: ...
@standard_promotion()
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    layout: Literal["contiguous", "zigzag"] = "contiguous",
    return_residual: bool = False,
    implementation: Implementation = None,
    **options: Any,
) -> Any:
    """`dot_product_attention` over sequences that are sharded along a mesh axis. Call it inside `shard_map`.

    Args:
      query: This device's queries; likewise `key` and `value`.
      axis_name: The mesh axis along which the tokens are sharded.
      layout: With "contiguous", device i of n holds part i of the sequence. With "zigzag", the sequence has
        2n parts and device i holds parts i and 2n - 1 - i, which gives all devices equal work under a causal mask.
      **options: Those of `dot_product_attention`. Lengths, windows, offsets and the functions' positions count in
        the whole sequence. Segment ids are sharded like the tokens. `bias`, `mask` and `block_mask` have this
        device's queries and all the keys, in sequence order.
    """
    if layout not in _CHUNKS_PER_DEVICE:
        raise ValueError(f'layout must be "contiguous" or "zigzag"; got {layout!r}')
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"ring_attention has no option {unknown[0]!r}; its options are {', '.join(_OPTIONS)}")
    try:
        ring = _Ring(axis_name, lax.axis_size(axis_name), _CHUNKS_PER_DEVICE[layout])
    except NameError as error:
        raise ValueError(
            f"axis_name must be an axis of the enclosing shard_map; got {axis_name!r}"
        ) from error
    by_index = {name: options.pop(name) for name in _PER_LOGIT if name in options}
    operands, static = arguments.normalize(query, key, value, ring.size, **options)
    T, S = operands.query.shape[1], operands.key.shape[1]
    if T % ring.chunks or S % ring.chunks:
        raise ValueError(
            f'layout="zigzag" needs an even number of tokens a device; got {T} queries and {S} keys'
        )
    shard = per_logit.Shard(ring.own_rows(T), ring.size, math.gcd(T, S) // ring.chunks)
    call = per_logit.Call(operands, static, options.get("query_offset"), shard)
    operands, static = call.with_options("ring_attention", implementation, **by_index)

    first_block = next(iter(ring.blocks(operands, static, 0)))
    nothing_to_do = 0 in (operands.query.size, operands.value.size)
    kernel = PALLAS.unless(
        lambda: None if nothing_to_do else vjp.obstacle(first_block.operands, first_block.options)
    )
    if choose("ring_attention", implementation, [kernel, XLA]) == "kernel" and not nothing_to_do:
        results = _on_kernels(guarded(operands, "ring_attention", implementation), static, ring)
    else:
        results = _on_xla(varying_alike(operands), static, ring)
    return arguments.as_returned(*results, query, return_residual)


class _Block(NamedTuple):
    """One chunk of this device's queries against one chunk of the keys that it holds."""

    rows: slice
    keys: slice
    corner: Callable[[jax.Array], tuple[jax.Array, ...]]  # Where it lies in an array like the bias.
    operands: Operands
    options: Options
    visible: jax.Array


@dataclasses.dataclass(frozen=True)
class _Ring:
    axis: Hashable
    size: int
    chunks: int

    def pass_on[Tree](self, tree: Tree) -> Tree:
        return lax.ppermute(tree, self.axis, [(i, (i + 1) % self.size) for i in range(self.size)])

    def go_round[State](
        self, x: Operands, visit: Callable[[_Index, Operands, State], State], state: State
    ) -> State:
        """`state = visit(step, operands, state)` for each device's keys. The next are on their way meanwhile."""

        def holding(keys: _Keys) -> Operands:
            return x._replace(key=keys[0], value=keys[1], key_segments=keys[2])

        def step(index: jax.Array, carry: tuple[_Keys, State]) -> tuple[_Keys, State]:
            keys, state = carry
            return self.pass_on(keys), visit(index, holding(keys), state)

        keys, state = lax.fori_loop(0, self.size - 1, step, ((x.key, x.value, x.key_segments), state))
        return visit(self.size - 1, holding(keys), state)

    def blocks(self, x: Operands, options: Options, step: _Index) -> list[_Block]:
        here = lax.axis_index(self.axis)
        query_chunks = self._chunks(here, x.query.shape[1])
        key_chunks = self._chunks((here - step) % self.size, x.key.shape[1])
        everything = (-x.query.shape[1] * self.size, x.key.shape[1] * self.size)
        pairs = itertools.product(query_chunks, key_chunks)
        return [_block(x, options, options.band == everything, *rows, *keys) for rows, keys in pairs]

    def own_rows(self, tokens: int) -> jax.Array:
        """Where this device's tokens stand in the sequence."""
        chunks = self._chunks(lax.axis_index(self.axis), tokens)
        return jnp.concatenate(
            [start + jnp.arange(tokens // self.chunks, dtype=jnp.int32) for _, start in chunks]
        )

    def _chunks(self, device: jax.Array, tokens: int) -> list[tuple[slice, jax.Array]]:
        """Where each chunk lies among the device's tokens, and where it starts in the sequence."""
        size = tokens // self.chunks
        places = (device, 2 * self.size - 1 - device)[: self.chunks]
        return [
            (slice(i * size, (i + 1) * size), (place * size).astype(jnp.int32))
            for i, place in enumerate(places)
        ]


def _block(
    x: Operands,
    options: Options,
    no_band: bool,
    rows: slice,
    first_row: jax.Array,
    keys: slice,
    first_key: jax.Array,
) -> _Block:
    T, S = rows.stop - rows.start, keys.stop - keys.start

    def corner(logits: jax.Array, unit: int = 1) -> tuple[jax.Array, ...]:
        _, _, t, s = logits.shape
        return tuple(map(jnp.int32, (0, 0, rows.start // unit * (t > 1), first_key // unit * (s > 1))))

    def window(logits: jax.Array, unit: int = 1) -> jax.Array:
        b, n, t, s = logits.shape
        return lax.dynamic_slice(logits, corner(logits, unit), (b, n, min(t, T // unit), min(s, S // unit)))

    band = jnp.asarray([options.band], jnp.int32) if x.band is None else x.band
    band = (band + (first_row - first_key)).clip(-T, S)
    part = x._replace(
        **jax.tree.map(lambda y: y[:, rows], {"query": x.query, "query_segments": x.query_segments}),
        **jax.tree.map(
            lambda y: y[:, keys], {"key": x.key, "value": x.value, "key_segments": x.key_segments}
        ),
        **jax.tree.map(window, {name: getattr(x, name) for name in _LIKE_LOGITS}),
        blocks=None if x.blocks is None else window(x.blocks, MASK_BLOCK),
        query_lengths=jax.tree.map(lambda n: (n - first_row).clip(0, T), x.query_lengths),
        key_lengths=jax.tree.map(lambda n: (n - first_key).clip(0, S), x.key_lengths),
        band=None if no_band else band,
    )
    visible = (band[:, 0] < S) & (band[:, 1] > -T)
    for lengths in jax.tree.leaves((part.query_lengths, part.key_lengths)):
        visible &= lengths > 0
    options = dataclasses.replace(options, band=(-T, S) if no_band else None)
    return _Block(rows, keys, corner, part, options, visible.any())


def _with_tokens(whole: jax.Array, tokens: slice, part: jax.Array, axis: int = 1) -> jax.Array:
    """Not `.at[].set`: where it covers everything, its empty index array crashes Shardy inside `shard_map`."""
    return lax.dynamic_update_slice_in_dim(whole, part, tokens.start, axis)


def _add_to_tokens(whole: jax.Array, tokens: slice, part: jax.Array, axis: int = 1) -> jax.Array:
    so_far = lax.slice_in_dim(whole, tokens.start, tokens.stop, axis=axis)
    return _with_tokens(whole, tokens, so_far + part, axis)


class _Partial(NamedTuple):
    """Attention over the keys that have come by so far."""

    output: jax.Array
    statistics: Statistics


def _forward(x: Operands, options: Options, ring: _Ring, attend: Attend) -> vjp.Results:
    unit = score_form(x, options).unit

    def add(block: _Block, state: _Partial) -> _Partial:
        output, statistics = attend(block.operands, block.options)
        so_far = jax.tree.map(lambda y: y[..., block.rows], state.statistics)
        merged, *shares = so_far.merge(statistics, unit)
        parts = zip(map(reference.per_token, shares), (state.output[:, block.rows], output), strict=True)
        earlier, later = (share * jnp.where(share == 0, 0, part) for share, part in parts)
        return _Partial(
            _with_tokens(state.output, block.rows, earlier + later),
            jax.tree.map(lambda whole, y: _with_tokens(whole, block.rows, y, 2), state.statistics, merged),
        )

    def visit(step: _Index, held: Operands, state: _Partial) -> _Partial:
        for block in ring.blocks(held._replace(sinks=None), options, step):
            state = lax.cond(block.visible, functools.partial(add, block), lambda same: same, state)
        return state

    (B, T, N, _), wide = x.query.shape, jnp.promote_types(x.query.dtype, jnp.float32)
    nothing = jnp.zeros_like(x.query, wide, (B, N, T))
    start = _Partial(
        jnp.zeros_like(x.query, wide, (B, T, N, x.value.shape[3])),
        Statistics(nothing + lowest_max(wide), nothing),
    )
    output, statistics = ring.go_round(x, visit, start)
    return vjp.Results(*reference.with_sinks(output, statistics, x, options), statistics)


def _on_xla(x: Operands, options: Options, ring: _Ring) -> tuple[jax.Array, jax.Array]:
    """The operands travel in float32, so that JAX adds up the blocks' gradients in that."""
    dtype, wide = x.query.dtype, jnp.promote_types(x.query.dtype, jnp.float32)

    def cast(y: Operands, dtype: DTypeLike) -> Operands:
        return y._replace(query=y.query.astype(dtype), key=y.key.astype(dtype), value=y.value.astype(dtype))

    x = cast(x, wide)._replace(bias=None if x.bias is None else x.bias.astype(wide))
    output, residual, _ = _forward(x, options, ring, lambda y, how: reference.over_keys(cast(y, dtype), how))
    return vjp.name_for_checkpoints(output.astype(dtype), residual)


def _attend_on_kernel(x: Operands, options: Options) -> tuple[jax.Array, Statistics]:
    output, _, statistics = vjp.FORWARD(x, options)
    return output, statistics


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
@standard_promotion()
def _on_kernels(x: Operands, options: Options, ring: _Ring) -> tuple[jax.Array, jax.Array]:
    return vjp.name_for_checkpoints(*_forward(x, options, ring, _attend_on_kernel)[:2])


@standard_promotion()
def _forward_rule(
    primals: Operands, options: Options, ring: _Ring
) -> tuple[tuple[jax.Array, jax.Array], vjp.Saved]:
    x = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    return vjp.save(primals, _forward(x, options, ring, _attend_on_kernel))


@standard_promotion()
def _backward_rule(
    options: Options, ring: _Ring, saved: vjp.Saved, cotangents: vjp.Cotangents
) -> tuple[Operands]:
    """The keys go round again, so that none but the device's own are kept. Their gradients follow a step behind."""
    whole, wanted = vjp.restore(saved, cotangents), vjp.wanted_of_keys(saved)
    x = whole.primal

    def add(block: _Block, sums: KeySums) -> KeySums:
        output, d_output = (y[:, block.rows] for y in (whole.output, whole.d_output))
        statistics, d_residual = jax.tree.map(
            lambda y: y[..., block.rows], (whole.statistics, whole.d_residual)
        )
        part = gradients.BackwardOperands(block.operands, output, statistics, d_output, d_residual)
        d = vjp.key_sums(part, block.options, wanted)

        def add_to_logits(total: jax.Array, part: jax.Array) -> jax.Array:
            corner = block.corner(total)
            return lax.dynamic_update_slice(
                total, lax.dynamic_slice(total, corner, part.shape) + part, corner
            )

        if sums.scale_sums is not None and d.scale_sums is not None:
            sums = sums._replace(scale_sums=_add_to_tokens(sums.scale_sums, block.rows, d.scale_sums, 3))
        return sums._replace(
            query=_add_to_tokens(sums.query, block.rows, d.query),
            key=_add_to_tokens(sums.key, block.keys, d.key),
            value=_add_to_tokens(sums.value, block.keys, d.value),
            bias=jax.tree.map(add_to_logits, sums.bias, d.bias),
            score_operands=jax.tree.map(add_to_logits, sums.score_operands, d.score_operands),
        )

    def visit(step: _Index, held: Operands, sums: KeySums) -> KeySums:
        d_key, d_value = ring.pass_on((sums.key, sums.value))
        sums = sums._replace(key=start.key, value=start.value)
        for block in ring.blocks(held, options, step):
            sums = lax.cond(block.visible, functools.partial(add, block), lambda same: same, sums)
        return sums._replace(key=sums.key + d_key, value=sums.value + d_value)

    B, T, N, _ = x.query.shape
    zeros = functools.partial(jnp.zeros_like, dtype=jnp.float32)
    row_sums = gradients.SCALE_SUMS * (wanted.scale + len(wanted.by_rows))
    start = KeySums(
        query=zeros(x.query),
        key=zeros(x.key),
        value=zeros(x.value),
        bias=zeros(x.bias) if wanted.bias and x.bias is not None else None,
        scale_sums=zeros(x.query, shape=(B, N, row_sums, T)) if row_sums else None,
        delta=gradients.delta(whole),
        score_operands=tuple(zeros(x.score_operands[i]) for i in wanted.by_keys),
    )
    sums = ring.go_round(x, visit, start)
    sums = sums._replace(key=ring.pass_on(sums.key), value=ring.pass_on(sums.value))
    totals = vjp.all_gradients(whole, sums, options, saved.wanted)
    rounded = lambda total, primal: None if total is None else total.astype(primal.dtype)
    return (jax.tree.map(rounded, totals, x, is_leaf=lambda total: total is None),)


_on_kernels.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
