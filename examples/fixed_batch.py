"""Pages, prefill and greedy decoding for a batch of prompts that start together."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import llama
import numpy as np
import operations
from jax import Array

import jax_cluster

Prompts = Sequence[Sequence[int]]
# Each step gives, for every prompt, the tokens that it has gained.
Steps = Iterator[list[list[int]]]

# The cache is donated, so each call updates it in place.
_prefill = jax.jit(llama.Llama.prefill, static_argnames="self", donate_argnames="cache")
_decode = jax.jit(llama.Llama.decode, static_argnames="self", donate_argnames="cache")

# Later tokens may be this many times larger than the prompts' before a float8 cache saturates.
_FLOAT8_HEADROOM = 4


@dataclasses.dataclass(frozen=True)
class Server:
    model: llama.Llama
    weights: llama.Weights
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    page_size: int = 16
    float8_cache: bool = False

    def prefill(
        self, prompts: Prompts, pages: int, page_table: np.ndarray | None
    ) -> tuple[Array, llama.Cache]:
        """The logits that follow each prompt, and a new pool of `pages` pages that holds the prompts."""
        lengths = lengths_of(prompts)
        tokens = padded(prompts, lengths.max())
        config, dtype = self.model.config, self.weights["embedding"].dtype
        head_shape = config.kv_heads, config.head_dim
        cache: llama.Cache
        if page_table is None:
            shape = (config.layers, len(prompts), lengths.max() + self.max_tokens, *head_shape)
            cache = operations.ContiguousCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
        else:
            k_scale = v_scale = None
            if self.float8_cache:
                dtype = jnp.float8_e4m3fn
                k_scale, v_scale = float8_scales(self.model, self.weights, tokens)
            cache = jax_cluster.KVCache.zeros(
                pages,
                self.page_size,
                *head_shape,
                dtype,
                layers=config.layers,
                k_scale=k_scale,
                v_scale=v_scale,
            )
        return _prefill(self.model, self.weights, tokens, cache, lengths, page_table)

    def decode(
        self,
        tokens: np.ndarray,
        cache: llama.Cache,
        lengths: np.ndarray,
        page_table: np.ndarray | None,
        query_lengths: np.ndarray | None = None,
    ) -> tuple[Array, llama.Cache]:
        return _decode(self.model, self.weights, tokens, cache, lengths, page_table, query_lengths)

    def allocate(self, capacities: np.ndarray) -> tuple[int, np.ndarray]:
        """How many pages hold that many tokens of each sequence, and their table, padded with -1."""
        counts = -(-capacities // self.page_size)
        used = np.arange(counts.max()) < counts[:, None]
        page_table = np.full(used.shape, -1, np.int32)
        page_table[used] = np.arange(counts.sum())
        return int(counts.sum()), page_table

    def is_finished(self, answer: Sequence[int]) -> bool:
        return len(answer) >= self.max_tokens or not self.stop_tokens.isdisjoint(answer[-1:])


def greedy(server: Server, prompts: Prompts) -> Steps:
    """Always takes the likeliest token."""
    lengths = lengths_of(prompts)
    is_paged = isinstance(server.model.operations, operations.Cluster)
    pages, page_table = server.allocate(lengths + server.max_tokens) if is_paged else (0, None)
    logits, cache = server.prefill(prompts, pages, page_table)
    answers: list[list[int]] = [[] for _ in prompts]
    while True:
        tokens = np.asarray(logits.argmax(axis=-1)).reshape(-1, 1)
        gained = [
            [] if server.is_finished(a) else [int(t)] for a, t in zip(answers, tokens.flat, strict=True)
        ]
        answers = [answer + new for answer, new in zip(answers, gained, strict=True)]
        yield gained
        if all(map(server.is_finished, answers)):
            return
        lengths = lengths + 1
        logits, cache = server.decode(tokens, cache, lengths, page_table)


@functools.partial(jax.jit, static_argnames="model")
def float8_scales(model: llama.Llama, weights: llama.Weights, tokens: Array) -> tuple[Array, Array]:
    """Scales `[layers, K]` for keys and values, from their largest entries on a sample of text."""
    rope = llama.rope_tables(model.config, tokens.shape[1])

    def attend(heads: Array, largest: Array, layer: Array | None) -> tuple[Array, Array]:
        q, k, v = operations.parted(heads, model.config.kv_heads)
        q, k = operations.rotate(q, rope), operations.rotate(k, rope)
        per_head = jnp.abs(jnp.stack([k, v])).max(axis=(1, 2, 4))
        return model.operations.attention(q, k, v), largest.at[:, layer].set(per_head.astype(jnp.float32))

    largest = jnp.zeros((2, model.config.layers, model.config.kv_heads), jnp.float32)
    _, largest = model.run_layers(weights, tokens, largest, attend)
    scales = jnp.where(largest > 0, largest, 1) * _FLOAT8_HEADROOM / float(jnp.finfo(jnp.float8_e4m3fn).max)
    return scales[0], scales[1]


def lengths_of(sequences: Prompts) -> np.ndarray:
    return np.array([len(sequence) for sequence in sequences], np.int32)


def padded(sequences: Prompts, width: int) -> np.ndarray:
    return np.array([[*sequence, *[0] * (width - len(sequence))] for sequence in sequences], np.int32)
