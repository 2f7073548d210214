"""A Llama-type model, dense or a mixture of experts, as pure functions of its weights."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from operations import Cluster, Plain, Rope, parted, rotate, without_recipe

# {"embedding": [V, D], "layers": ..., "norm": [D]}, and "head": [V, D] unless it is the embedding.
# "layers" is either one dict of stacked arrays, which is scanned, or a list of dicts, which is unrolled.
# The one dict is also unrolled if it has a list in place of any stack. It still takes one cache.
# With `Cluster`, a layer's matrices may be `jax_cluster.Quantized`, and are then `[..., outputs, inputs]`.
Weights = dict[str, Any]
# (a weight's name, that weight of each layer in turn) -> the stacked weight
Stack = Callable[[str, Iterable[Array]], Any]
# Stacked layers share one cache with a layers axis. A list of layers takes a list of caches.
Cache = Any
# (the heads of query, key and value in one array, cache, layer index) -> (attention's output, cache)
Attend = Callable[[Array, Cache, Array | None], tuple[Array, Cache]]


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3's: slow rotations become `factor` times slower, and fast ones stay."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class Experts:
    """Each layer has `count` MLPs, and a router that sends each token to `per_token` of them."""

    count: int
    per_token: int
    normalized: bool = True  # Whether the chosen experts' probabilities are rescaled to add up to 1.


@dataclasses.dataclass(frozen=True)
class Multipliers:
    """Granite's constant factors."""

    embedding: float = 1.0
    query: float = 1.0  # On top of attention's 1 / sqrt(head_dim).
    residual: float = 1.0  # On what attention and the MLP add to the residual stream.
    logits: float = 1.0


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    tied_embeddings: bool = False
    norm_epsilon: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    experts: Experts | None = None
    head_norms: bool = False  # Qwen3 normalises each head of the query and the key, before the rotation.
    multipliers: Multipliers = Multipliers()


SMOLLM2_135M = Config(49152, 30, 576, 1536, 9, 3, 64, tied_embeddings=True, rope_theta=100_000.0)
LLAMA3_8B = Config(128256, 32, 4096, 14336, 32, 8, 128, rope_theta=500_000.0)
QWEN3_30B_A3B = Config(
    151936,
    48,
    2048,
    768,
    32,
    4,
    128,
    norm_epsilon=1e-6,
    rope_theta=1e6,
    experts=Experts(128, 8),
    head_norms=True,
)


@dataclasses.dataclass(frozen=True)
class Llama:
    """Holds no arrays, so it can be a static argument of `jax.jit`."""

    config: Config
    operations: Cluster | Plain

    def logits(self, weights: Weights, tokens: Array) -> Array:
        """`[B, T]` tokens to `[B, T, V]` logits, with no cache."""
        return self._head(weights, self._without_cache(weights, tokens))

    def loss(self, weights: Weights, tokens: Array) -> Array:
        """The mean cross-entropy of each token of `[B, T + 1]` given those before it."""
        x = self._without_cache(weights, tokens[:, :-1])
        return self.operations.loss(*self._head_factors(weights, x), tokens[:, 1:])

    def prefill(
        self, weights: Weights, tokens: Array, cache: Cache, lengths: Array, page_table: Array | None
    ) -> tuple[Array, Cache]:
        """Caches prompts `[B, T]`, padded on the right, and gives the `[B, V]` logits that follow each."""
        rope = rope_tables(self.config, tokens.shape[1])

        def attend(heads: Array, cache: Cache, layer: Array | None) -> tuple[Array, Cache]:
            q, k, v = parted(heads, self.config.kv_heads)
            q, k = rotate(q, rope), rotate(k, rope)
            cache = self.operations.append(k, v, cache, lengths, page_table, layer)
            return self.operations.attention(q, k, v), cache

        x, cache = self.run_layers(weights, tokens, cache, attend)
        return self._head(weights, x[jnp.arange(len(x)), lengths - 1], jnp.float32), cache

    def decode(
        self,
        weights: Weights,
        tokens: Array,
        cache: Cache,
        lengths: Array,
        page_table: Array | None,
        query_lengths: Array | None = None,
    ) -> tuple[Array, Cache]:
        """Caches new tokens `[B, T]`, which `lengths` includes, and gives their `[B, T, V]` logits."""
        rope = rope_tables(self.config, _capacity(cache, page_table))

        def attend(heads: Array, cache: Cache, layer: Array | None) -> tuple[Array, Cache]:
            return self.operations.decode(heads, cache, lengths, page_table, layer, rope, query_lengths)

        x, cache = self.run_layers(weights, tokens, cache, attend)
        return self._head(weights, x, jnp.float32), cache

    def decode_packed(
        self,
        weights: Weights,
        tokens: Array,
        cache: Cache,
        lengths: Array,
        page_table: Array,
        query_starts: Array,
    ) -> tuple[Array, Cache]:
        """Caches the new tokens of all sequences, and gives the `[B, V]` logits that follow each one's last.

        Sequence b has `tokens[query_starts[b] : query_starts[b + 1]]`. With none, its logits mean nothing.
        """
        operations = self.operations
        if not isinstance(operations, Cluster):
            raise ValueError("a packed batch needs a paged cache, which the model on jax.nn lacks")
        rope = rope_tables(self.config, _capacity(cache, page_table))

        def attend(heads: Array, cache: Cache, layer: Array | None) -> tuple[Array, Cache]:
            output, cache = operations.decode(
                heads[0], cache, lengths, page_table, layer, rope, None, query_starts
            )
            return output[None], cache

        x, cache = self.run_layers(weights, tokens[None], cache, attend)
        return self._head(weights, x[0, jnp.maximum(query_starts[1:] - 1, 0)], jnp.float32), cache

    def run_layers(
        self, weights: Weights, tokens: Array, cache: Cache, attend: Attend
    ) -> tuple[Array, Cache]:
        x = _scaled(weights["embedding"][tokens], self.config.multipliers.embedding)
        layers = weights["layers"]
        if isinstance(layers, list):
            caches = list(cache or [None] * len(layers))
            for i, layer in enumerate(layers):
                x, caches[i] = self._block(layer, x, caches[i], None, attend)
            return x, caches
        if any(isinstance(stack, list) for stack in layers.values()):
            block = jax.jit(functools.partial(self._block, attend=attend))  # So that it is traced once.
            for i in range(self.config.layers):
                layer = {name: stack[i] for name, stack in layers.items()}
                x, cache = block(layer, x, cache, jnp.int32(i))
            return x, cache

        # The cache is carried whole and indexed by layer. Scanning over its layers would copy it.
        def step(carry: tuple[Array, Cache], scanned: tuple[Weights, Array]) -> tuple[Any, None]:
            layer, index = scanned
            return self._block(layer, *carry, index, attend), None

        return jax.lax.scan(step, (x, cache), (layers, jnp.arange(self.config.layers)))[0]

    def _block(
        self, layer: Weights, x: Array, cache: Cache, index: Array | None, attend: Attend
    ) -> tuple[Array, Cache]:
        config, operations = self.config, self.operations
        qkv = operations.linear(self._norm(x, layer["attention_norm"]), layer["qkv"])
        heads = qkv.reshape(*x.shape[:2], -1, config.head_dim)
        if config.head_norms or config.multipliers.query != 1:
            q, k, v = parted(heads, config.kv_heads)
            if config.head_norms:
                q, k = self._norm(q, layer["query_norm"]), self._norm(k, layer["key_norm"])
            heads = jnp.concatenate([_scaled(q, config.multipliers.query), k, v], axis=2)
        attended, cache = attend(heads, cache, index)
        x = self._add_linear(x, attended.reshape(*x.shape[:2], -1), layer["out"])
        return self._add_mlp(layer, x), cache

    def _add_mlp(self, layer: Weights, x: Array) -> Array:
        config, operations = self.config, self.operations
        normed = self._norm(x, layer["mlp_norm"])
        if config.experts is None:
            matrices = layer["gate"], layer["up"], layer["down"]
            if config.multipliers.residual == 1:
                return operations.mlp(normed, *matrices, x)
            return x + _scaled(operations.mlp(normed, *matrices), config.multipliers.residual)
        # In 16 bits the router's logits would often tie.
        logits = without_recipe(operations).linear(normed, layer["router"], out_dtype=jnp.float32)
        chosen, shares = route(logits, config.experts)
        shares = _scaled(shares, config.multipliers.residual)
        return x + operations.experts(normed, layer["gate"], layer["up"], layer["down"], chosen, shares)

    def _add_linear(self, x: Array, hidden: Array, w: Array) -> Array:
        if (factor := self.config.multipliers.residual) == 1:
            return self.operations.linear(hidden, w, x)
        return x + _scaled(self.operations.linear(hidden, w), factor)

    def _without_cache(self, weights: Weights, tokens: Array) -> Array:
        rope = rope_tables(self.config, tokens.shape[1])

        def attend(heads: Array, cache: None, layer: Array | None) -> tuple[Array, None]:
            q, k, v = parted(heads, self.config.kv_heads)
            return self.operations.attention(rotate(q, rope), rotate(k, rope), v), None

        return self.run_layers(weights, tokens, None, attend)[0]

    def _head(self, weights: Weights, x: Array, dtype: DTypeLike | None = None) -> Array:
        x, head = self._head_factors(weights, x)
        return without_recipe(self.operations).linear(x, head, transposed=True, out_dtype=dtype)

    def _head_factors(self, weights: Weights, x: Array) -> tuple[Array, Array]:
        x = _scaled(self._norm(x, weights["norm"]), self.config.multipliers.logits)
        return x, weights.get("head", weights["embedding"])

    def _norm(self, x: Array, gain: Array) -> Array:
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.config.norm_epsilon)
        return (wide * scale * gain).astype(x.dtype)


def route(logits: Array, experts: Experts) -> tuple[Array, Array]:
    """From a router's `[..., count]` logits, each token's `[..., per_token]` experts and their shares."""
    shares, chosen = jax.lax.top_k(jax.nn.softmax(logits), experts.per_token)
    return chosen, shares / shares.sum(axis=-1, keepdims=True) if experts.normalized else shares


def _capacity(cache: Cache, page_table: Array | None) -> int:
    page_size = (cache[0] if isinstance(cache, list) else cache).k.shape[-3]
    return page_size * (1 if page_table is None else page_table.shape[1])


def _scaled(x: Array, factor: float) -> Array:
    """`x * factor` would first round the factor to `x`'s dtype."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


def rope_tables(config: Config, positions: int) -> Rope:
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if scaling := config.rope_scaling:
        turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
        limits = scaling.low_freq_factor, scaling.high_freq_factor
        frequencies *= np.interp(turns, limits, (1 / scaling.factor, 1))
    angles = np.outer(np.arange(positions), frequencies)
    return jnp.asarray(np.cos(angles), jnp.float32), jnp.asarray(np.sin(angles), jnp.float32)


def weight_shapes(config: Config) -> Weights:
    """With stacked layers. Matrices in a layer are `[inputs, outputs]`, after any axis of experts."""
    D, F, H = config.width, config.mlp_width, config.head_dim
    layer: dict[str, tuple[int, ...]] = {
        "attention_norm": (D,),
        "qkv": (D, (config.heads + 2 * config.kv_heads) * H),
        "out": (config.heads * H, D),
        "mlp_norm": (D,),
    }
    if config.head_norms:
        layer |= {"query_norm": (H,), "key_norm": (H,)}
    if config.experts:
        E = config.experts.count
        layer |= {"router": (D, E), "gate": (E, D, F), "up": (E, D, F), "down": (E, F, D)}
    else:
        layer |= {"gate": (D, F), "up": (D, F), "down": (F, D)}
    tables = ["embedding"] if config.tied_embeddings else ["embedding", "head"]
    layers = {name: (config.layers, *shape) for name, shape in layer.items()}
    return {"layers": layers, "norm": (D,)} | dict.fromkeys(tables, (config.vocabulary, D))


def random_weights(
    config: Config, dtype: DTypeLike, seed: int = 0, *, stacked: bool = True, stack: Stack | None = None
) -> Weights:
    """Made on the device, one array at a time. Given `stack`, the layers are made singly, and it stacks them."""
    shapes = weight_shapes(config)
    layers = shapes.pop("layers")
    seeds = np.random.default_rng(seed)

    def make(name: str, shape: tuple[int, ...]) -> Array:
        if name.endswith("norm"):
            return jnp.ones(shape, dtype)
        inputs = shape[-2] if name in layers else config.width
        return _normal(seeds.integers(2**31), inputs**-0.5, shape, dtype)

    weights = {name: make(name, shape) for name, shape in shapes.items()}
    if stack:
        singly = lambda name: (make(name, layers[name][1:]) for _ in range(config.layers))
        return weights | {"layers": {name: stack(name, singly(name)) for name in layers}}
    if stacked:
        return weights | {"layers": {name: make(name, shape) for name, shape in layers.items()}}
    unstacked = [
        {name: make(name, shape[1:]) for name, shape in layers.items()} for _ in range(config.layers)
    ]
    return weights | {"layers": unstacked}


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _normal(seed: int, deviation: float, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return (deviation * jax.random.normal(jax.random.key(seed), shape, jnp.float32)).astype(dtype)
