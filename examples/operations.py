"""The operations that the model needs, on `jax_cluster` and, for comparison, on plain JAX."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jax_cluster

Rope = tuple[Array, Array]  # cos and sin, each [positions, H / 2]
Matrix = Array | jax_cluster.Quantized
Recipe = Literal["float8_rows", "float8_blocks"]


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Fused kernels and a paged cache."""

    implementation: Literal["kernel", "xla"] | None = None
    recipe: Recipe | None = None  # For `linear` and `mlp`. The experts and the loss take none.

    def linear(
        self,
        x: Array,
        w: Matrix,
        residual: Array | None = None,
        *,
        transposed: bool = False,
        out_dtype: DTypeLike | None = None,
    ) -> Array:
        return jax_cluster.matmul(
            x,
            w,
            transpose_b=transposed or _is_quantized(w),
            residual=residual,
            out_dtype=out_dtype,
            recipe=self.recipe,
            implementation=self.implementation,
        )

    def mlp(
        self, x: Array, w_gate: Matrix, w_up: Matrix, w_down: Matrix, residual: Array | None = None
    ) -> Array:
        return jax_cluster.gated_mlp(
            x,
            w_gate,
            w_up,
            w_down,
            residual=residual,
            transpose_w=_is_quantized(w_gate),
            recipe=self.recipe,
            implementation=self.implementation,
        )

    def experts(
        self, x: Array, w_gate: Matrix, w_up: Matrix, w_down: Matrix, chosen: Array, shares: Array
    ) -> Array:
        """For each token, the sum of its `chosen` experts' gated MLPs, each times its share."""
        return jax_cluster.moe_mlp(
            x,
            w_gate,
            w_up,
            w_down,
            chosen,
            shares,
            transpose_w=_is_quantized(w_gate),
            implementation=self.implementation,
        )

    def loss(self, x: Array, head: Array, targets: Array) -> Array:
        """The mean cross-entropy of the logits `x @ head.T`."""
        return jax_cluster.linear_cross_entropy(
            x, head, targets, transpose_w=True, implementation=self.implementation
        )

    def attention(self, q: Array, k: Array, v: Array) -> Array:
        return jax_cluster.dot_product_attention(q, k, v, is_causal=True, implementation=self.implementation)

    def append(
        self,
        k: Array,
        v: Array,
        cache: jax_cluster.KVCache,
        lengths: Array,
        page_table: Array | None,
        layer: Array | None,
    ) -> jax_cluster.KVCache:
        """Stores the first `lengths` tokens of each sequence."""
        slots = jnp.arange(k.shape[1])
        return cache.append(k, v, jnp.where(slots < lengths[:, None], slots, -1), page_table, layer=layer)

    def decode(
        self,
        heads: Array,
        cache: jax_cluster.KVCache,
        lengths: Array,
        page_table: Array | None,
        layer: Array | None,
        rope: Rope,
        query_lengths: Array | None,
        query_starts: Array | None = None,
    ) -> tuple[Array, jax_cluster.KVCache]:
        return jax_cluster.decode_step(
            heads,
            None,
            None,
            cache,
            lengths,
            page_table,
            layer=layer,
            rope=rope,
            query_lengths=query_lengths,
            query_starts=query_starts,
            implementation=self.implementation,
        )


def _is_quantized(w: Matrix) -> bool:
    """Such a matrix is `[..., outputs, inputs]`."""
    return isinstance(w, jax_cluster.Quantized)


class ContiguousCache(NamedTuple):
    """`[B, S, K, H]`, or `[layers, B, S, K, H]`."""

    k: Array
    v: Array


@dataclasses.dataclass(frozen=True)
class Plain:
    """`jnp.dot`, `lax.ragged_dot`, `jax.nn` and a contiguous cache. It decodes one token at a time."""

    attention_implementation: Literal["xla", "cudnn"] = "xla"
    ragged_dot: Callable[[Array, Array, Array], Array] = jax.lax.ragged_dot

    def linear(
        self,
        x: Array,
        w: Array,
        residual: Array | None = None,
        *,
        transposed: bool = False,
        out_dtype: DTypeLike | None = None,
    ) -> Array:
        y = jnp.dot(x, w.T if transposed else w, preferred_element_type=out_dtype)
        return y if residual is None else y + residual

    def mlp(
        self, x: Array, w_gate: Array, w_up: Array, w_down: Array, residual: Array | None = None
    ) -> Array:
        hidden = jax.nn.silu(jnp.dot(x, w_gate)) * jnp.dot(x, w_up)
        return self.linear(hidden, w_down, residual)

    def experts(
        self, x: Array, w_gate: Array, w_up: Array, w_down: Array, chosen: Array, shares: Array
    ) -> Array:
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=len(w_gate))
        rows = jnp.take(x.reshape(-1, x.shape[-1]), order // chosen.shape[-1], axis=0, mode="clip")
        hidden = jax.nn.silu(self.ragged_dot(rows, w_gate, sizes)) * self.ragged_dot(rows, w_up, sizes)
        outputs = self.ragged_dot(hidden, w_down, sizes)
        # Each token gathers its results, where a scatter would need atomic additions.
        outputs = jnp.take(outputs, jnp.argsort(order), axis=0, mode="clip", unique_indices=True)
        return jnp.sum(shares[..., None] * outputs.reshape(*chosen.shape, -1), axis=-2).astype(x.dtype)

    def loss(self, x: Array, head: Array, targets: Array) -> Array:
        logits = self.linear(x, head, transposed=True).astype(jnp.float32)
        # A mask, because its gradient fuses with the softmax's and a gather's does not.
        is_target = targets[..., None] == jnp.arange(len(head))
        return jnp.mean(jax.nn.logsumexp(logits, axis=-1) - jnp.sum(logits, axis=-1, where=is_target))

    def attention(self, q: Array, k: Array, v: Array) -> Array:
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=True, implementation=self.attention_implementation
        )

    def append(
        self,
        k: Array,
        v: Array,
        cache: ContiguousCache,
        lengths: Array,
        page_table: Array | None,
        layer: Array | None,
    ) -> ContiguousCache:
        index = (... if layer is None else layer, *jnp.s_[:, : k.shape[1], :, :])
        return ContiguousCache(cache.k.at[index].set(k), cache.v.at[index].set(v))

    def decode(
        self,
        heads: Array,
        cache: ContiguousCache,
        lengths: Array,
        page_table: Array | None,
        layer: Array | None,
        rope: Rope,
        query_lengths: Array | None,
    ) -> tuple[Array, ContiguousCache]:
        q, k, v = parted(heads, cache.k.shape[-2])
        if q.shape[1] != 1 or page_table is not None or query_lengths is not None:
            raise ValueError("Plain decodes one token of each sequence, with no page table")
        slots = lengths[:, None] - 1
        angles = rope[0][slots], rope[1][slots]
        index = (... if layer is None else layer, *jnp.s_[jnp.arange(len(q))[:, None], slots, :, :])
        cache = ContiguousCache(cache.k.at[index].set(rotate(k, angles)), cache.v.at[index].set(v))
        keys, values = cache if layer is None else (cache.k[layer], cache.v[layer])
        output = jax.nn.dot_product_attention(
            rotate(q, angles),
            keys,
            values,
            key_value_seq_lengths=lengths,
            implementation=self.attention_implementation,
        )
        return output, cache


def without_recipe(operations: Cluster | Plain) -> Cluster | Plain:
    """For the router and the head, whose logits float8 would disturb."""
    if isinstance(operations, Cluster) and operations.recipe:
        return dataclasses.replace(operations, recipe=None)
    return operations


def parted(heads: Array, kv_heads: int) -> list[Array]:
    """Query, key and value, from the `[B, T, heads, H]` of one projection."""
    return jnp.split(heads, [heads.shape[2] - 2 * kv_heads, heads.shape[2] - kv_heads], axis=2)


def rotate(x: Array, rope: Rope) -> Array:
    """The rotary embedding of `x` `[B, T, heads, H]`, given each token's row of the tables."""
    cos, sin = (table[..., None, :] for table in rope)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


BY_NAME: dict[str, Cluster | Plain] = {
    "auto": Cluster(),
    "kernel": Cluster("kernel"),
    "xla": Cluster("xla"),
    "jax.nn": Plain(),
}
