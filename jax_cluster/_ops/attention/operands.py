"""An attention call in the one form that the definition and the kernels read."""

import dataclasses
from typing import NamedTuple

import jax

from jax_cluster._ops.attention.config import AttentionConfig
from jax_cluster._ops.attention.dropout import Dropout
from jax_cluster._ops.attention.mods import Mod
from jax_cluster._runtime.tuning.tunable import KeyParts
from jax_cluster._runtime.types import PyTree

MASK_BLOCK = 64


class Operands(NamedTuple):
    """The arrays. b divides B; n, t and s are N, T and S, or 1."""

    query: jax.Array  # [B, T, N, H]
    key: jax.Array  # [b, S, K, H]
    value: jax.Array  # [b, S, K, Hv]
    bias: jax.Array | None = None  # [b, n, t, s]
    mask: jax.Array | None = None  # bool [b, n, t, s]
    scale: jax.Array | None = None  # float32 [b], when traced.
    query_lengths: jax.Array | None = None  # int32 [b], in [0, T]
    key_lengths: jax.Array | None = None  # int32 [b], in [0, S]
    band: jax.Array | None = None  # int32 [b, 2], when traced. See `Options.band`.
    query_segments: jax.Array | None = None  # int32 [b, T]
    key_segments: jax.Array | None = None  # int32 [b, S]
    sinks: jax.Array | None = None  # float32 [b, N]
    score_operands: PyTree = ()  # Tuples of [b, n, t, s]. See `mods.py`.
    mask_operands: PyTree = ()
    blocks: jax.Array | None = None  # bool [b, n, T / MASK_BLOCK, S / MASK_BLOCK]
    dropout_words: PyTree = ()  # int32 [b, n, T, 1] and [b, n, 1, S]

    def given(self) -> dict[str, PyTree]:
        """The fields that hold anything."""
        return {name: x for name, x in self._asdict().items() if jax.tree.leaves(x)}

    def band_ends(self, options: "Options") -> tuple[int, int] | jax.Array:
        """`low` and `high`: numbers, or if the band is traced `[b]` each."""
        ends = options.band if self.band is None else self.band.T
        assert ends is not None
        return ends


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """What is known at trace time.

    The band `(low, high)` is the causal rule, the window and the query offset in one: query i sees key j if
    `low <= j - i <= high`. Both ends lie in [-T, S], so that full attention is `(-T, S)`. It may be empty.
    """

    scale: float | None  # None when traced.
    band: tuple[int, int] | None  # None when traced.
    soft_cap: float | None = None
    deterministic: bool = False
    config: AttentionConfig | None = None
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    dropout: Dropout | None = None


def per_logit_options(operands: Operands, options: Options) -> list[str]:
    """The names of those that the call has."""
    given = {"score_mod": options.score_mod, "mask_mod": options.mask_mod, "block_mask": operands.blocks}
    return [name for name, x in (given | {"dropout": options.dropout}).items() if x is not None]


def tuning_keys(operands: Operands, options: Options) -> list[KeyParts]:
    key = {
        "query": operands.query,
        "key": operands.key,
        "value": operands.value,
        "bias": operands.bias,
        "mask": operands.mask,
        "scale": options.scale if operands.scale is None else operands.scale,
        "query_lengths": operands.query_lengths,
        "key_lengths": operands.key_lengths,
        "band": options.band if operands.band is None else operands.band,
        "query_segments": operands.query_segments,
        "key_segments": operands.key_segments,
        "sinks": operands.sinks,
        "soft_cap": options.soft_cap,
        "deterministic": options.deterministic,
        "score_mod": options.score_mod.digest if options.score_mod else None,
        "mask_mod": options.mask_mod.digest if options.mask_mod else None,
        "score_operands": _types_of(operands.score_operands),
        "mask_operands": _types_of(operands.mask_operands),
        "dropout_words": _types_of(operands.dropout_words),
        "blocks": operands.blocks,
        "dropout": options.dropout is not None,
    }
    return [key]


def _types_of(arrays: PyTree) -> str | None:
    return "+".join(f"{x.dtype}{list(x.shape)}" for x in arrays) or None
