"""Checks the arguments that act on each logit by its indices, and adds them to a call."""

import dataclasses
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_cluster._ops.attention import dropout, mods
from jax_cluster._ops.attention.mods import Function
from jax_cluster._ops.attention.operands import MASK_BLOCK, Operands, Options
from jax_cluster._runtime.arguments import as_array, cdiv, is_static, saturated_int32
from jax_cluster._runtime.promotion import standard_promotion
from jax_cluster._runtime.transforms.sharding import replicated


class SharedKey(NamedTuple):
    """A `dropout_key` that gives all examples and heads one mask, for Flax's `broadcast_dropout`."""

    key: jax.Array


class Shard(NamedTuple):
    """A device's place in a ring."""

    rows: jax.Array  # Of its queries, in the whole sequence.
    devices: int
    granule: int  # Queries and keys are cut at its multiples.


class Call:
    def __init__(
        self, operands: Operands, options: Options, query_offset: ArrayLike | None, shard: Shard | None = None
    ) -> None:
        self.operands, self.options, self._shard = operands, options, shard
        (B, T, N, _), S = operands.query.shape, operands.key.shape[1]
        self._shape, self._offset = (B, N, T, S * (shard.devices if shard else 1)), query_offset
        self._causes = list[str]()  # Of arrays as large as the logits, where the user gave none.

    def with_options(
        self,
        operation: str,
        implementation: str | None,
        /,
        *,
        score_mod: Function | None = None,
        mask_mod: Function | None = None,
        block_mask: ArrayLike | None = None,
        block_size: int | tuple[int, int] = 128,
        dropout_rate: float = 0.0,
        dropout_key: jax.Array | SharedKey | None = None,
    ) -> tuple[Operands, Options]:
        self.add_score_mod(score_mod)
        self.add_mask_mod(mask_mod)
        self.add_block_mask(block_mask, block_size)
        self.add_dropout(dropout_rate, dropout_key)
        for cause in self._causes:
            mods.report_whole_array(operation, cause, implementation)
        return self.operands, self.options

    @standard_promotion()
    def add_score_mod(self, function: Function | None) -> None:
        if function is not None:
            mod, operands, cause = mods.trace("score_mod", function, self._indices())
            self._causes += [cause] if cause and not mod.obstacle else []
            self._update({"score_mod": mod}, score_operands=operands)

    @standard_promotion()
    def add_mask_mod(self, function: Function | None) -> None:
        if function is None:
            return
        mod, operands, cause = mods.trace("mask_mod", function, self._indices())
        operands = jax.lax.stop_gradient(operands)
        if cause:
            self._add_mask(mod(*operands), cause)
        else:
            self._update({"mask_mod": mod}, mask_operands=operands)

    def add_block_mask(self, block_mask: ArrayLike | None, block_size: int | tuple[int, int]) -> None:
        if block_mask is None:
            return
        sizes = tuple(block_size) if isinstance(block_size, tuple | list) else (block_size,) * 2
        if len(sizes) != 2 or not all(isinstance(x, numbers.Integral) and x > 0 for x in sizes):
            raise ValueError(f"block_size must be a positive integer or a pair of them; got {block_size!r}")
        blocks = as_array("block_mask", block_mask, jnp.bool_, "a boolean array")
        shape = (1,) * (4 - blocks.ndim) + blocks.shape
        whole = (*self._shape[:2], *map(cdiv, self._shape[2:], sizes))
        if blocks.ndim > 4 or any(own not in (1, full) for own, full in zip(shape, whole, strict=True)):
            raise ValueError(
                f"with block_size {sizes}, block_mask must broadcast to {whole}; got {blocks.shape}"
            )
        blocks = jnp.broadcast_to(blocks.reshape(shape), (*shape[:2], *whole[2:]))
        cause = None
        if any(size % MASK_BLOCK for size in sizes):
            cause = f"block_size is {sizes}, not multiples of {MASK_BLOCK}"
        elif self._shard and self._shard.granule % MASK_BLOCK:
            cause = f"block_mask is given, and the ring's parts are not multiples of {MASK_BLOCK} tokens"
        unit = 1 if cause else MASK_BLOCK
        for axis, size in enumerate(sizes, 2):
            blocks = blocks.take(jnp.arange(cdiv(self._shape[axis], unit)) * unit // size, axis)
        if cause:
            self._add_mask(blocks, cause)
        else:
            self._update({}, blocks=blocks)

    @standard_promotion()
    def add_dropout(self, rate: float, key: jax.Array | SharedKey | None) -> None:
        if not is_static(rate):
            raise TypeError(f"dropout_rate must be a number that is known at trace time; got {rate!r}")
        if not 0 <= rate < 1:
            raise ValueError(f"dropout_rate must be at least 0 and less than 1; got {rate}")
        if not rate:
            return
        if key is None:
            raise ValueError(f"dropout_rate={rate} needs a dropout_key")
        indices = self._indices()
        if isinstance(key, SharedKey):
            key, indices[:2] = key.key, [x[:1, :1] for x in indices[:2]]
        is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        is_raw = isinstance(key, jax.Array | np.ndarray) and key.dtype == jnp.uint32
        if not (is_typed or is_raw) or key.ndim != is_raw:
            raise TypeError(f"dropout_key must be one key, as from jax.random.key; got {key!r}")
        self._update({"dropout": dropout.Dropout.of(float(rate))}, dropout_words=dropout.words(key, indices))

    def _indices(self) -> list[jax.Array]:
        b, n, q, k = (
            jnp.arange(size, dtype=jnp.int32).reshape([size if i == axis else 1 for i in range(4)])
            for axis, size in enumerate(self._shape)
        )
        q = self._shard.rows.reshape(q.shape) if self._shard else q
        if self._offset is not None:
            q += replicated(saturated_int32("query_offset", self._offset)).reshape(-1, 1, 1, 1)
        return [b, n, q, k]

    def _add_mask(self, mask: jax.Array, cause: str) -> None:
        self._causes.append(cause)
        self._update({}, mask=mask if self.operands.mask is None else mask & self.operands.mask)

    def _update(self, options: dict[str, object], **operands: object) -> None:
        self.options = dataclasses.replace(self.options, **options)  # type: ignore[arg-type]
        self.operands = self.operands._replace(**operands)  # type: ignore[arg-type]
