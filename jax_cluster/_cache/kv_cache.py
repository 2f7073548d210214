"""The key/value cache: pools of pages, and how tokens get into them and out again."""

import dataclasses
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_cluster._cache import arguments, pools
from jax_cluster._cache.append import Write, append
from jax_cluster._cache.read import Read, read
from jax_cluster._runtime.arguments import integers, is_symbolic, reals, static_count

Layout = Literal["NHD", "HND"]

_DTYPES = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.int8, jnp.float32)))


class Geometry(NamedTuple):
    layers: int | None
    pages: int
    page_size: int
    kv_heads: int
    head_dim: int


@dataclasses.dataclass(frozen=True, eq=False)
class KVCache:
    """Keys and values in pages. A pytree; its methods return a new cache.

    `k` and `v` are `[pages, page_size, K, H]` (`"NHD"`) or `[pages, K, page_size, H]` (`"HND"`), with a
    leading layers axis if calls pass `layer`. The real value is the stored value times its scale, which is a
    scalar or `[K]`; with layers, a scalar, `[layers, 1]` or `[layers, K]`.

    A latent cache has `value_dim` in place of `v` and `v_scale`: a token's value is the first `value_dim` numbers of
    its key.
    """

    k: jax.Array
    v: jax.Array | None
    k_scale: ArrayLike | None = None
    v_scale: ArrayLike | None = None
    layout: Layout = dataclasses.field(default="NHD", metadata={"static": True})
    value_dim: int | None = dataclasses.field(default=None, metadata={"static": True})

    def __post_init__(self) -> None:
        # The arrays are checked on use, since JAX also builds caches of shardings, axes and placeholders.
        if self.layout not in ("NHD", "HND"):
            raise ValueError(f'layout must be "NHD" or "HND"; got {self.layout!r}')
        if self.value_dim is not None:
            static_count("value_dim", self.value_dim, least=1)

    @classmethod
    def zeros(
        cls,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        *,
        layers: int | None = None,
        k_scale: ArrayLike | None = None,
        v_scale: ArrayLike | None = None,
        layout: Layout = "NHD",
        value_dim: int | None = None,
    ) -> Self:
        """An empty cache. For a contiguous one, give each sequence one page as long as it may grow."""
        page = [("page_size", page_size), ("kv_heads", kv_heads)][:: -1 if layout == "HND" else 1]
        axes = [("pages", pages), *page, ("head_dim", head_dim)]
        shape = tuple(
            size if is_symbolic(size) else static_count(name, size, least=0)
            for name, size in (axes if layers is None else [("layers", layers), *axes])
        )
        _check_dtype("dtype", jnp.dtype(dtype))
        # Every leaf gets a buffer of its own, or the cache could not be donated.
        k_scale, v_scale = (
            None if scale is None else jnp.array(reals(name, scale))
            for name, scale in (("k_scale", k_scale), ("v_scale", v_scale))
        )
        v = jnp.zeros(shape, dtype) if value_dim is None else None
        cache = cls(jnp.zeros(shape, dtype), v, k_scale, v_scale, layout, value_dim)
        scales_of(cache, geometry_of(cache))
        return cache

    def append(
        self,
        key: ArrayLike,
        value: ArrayLike | None,
        slots: ArrayLike,
        page_table: ArrayLike | None = None,
        *,
        layer: ArrayLike | None = None,
    ) -> Self:
        """Writes `key` and `value`, `[B, T, K, H]`, at `slots` `[B, T]` of each sequence.

        Values are divided by their scale and saturate. A slot that is negative, past the capacity or on a
        page outside the pool is dropped. Under `jit` the write is in place if the cache is donated or carried.
        For a latent cache `value` is None.
        """
        geometry = geometry_of(self)
        slots = integers("slots", slots, ("B", "T"))
        shape = (*slots.shape, geometry.kv_heads, geometry.head_dim)
        write = Write(
            arguments.new_heads("key", key, shape),
            arguments.new_values(value, shape, is_latent=self.v is None),
            self.k,
            self.v,
            slots,
            arguments.page_table(page_table, slots.shape[0], geometry.pages),
            arguments.layer(layer, geometry.layers),
            *scales_of(self, geometry),
        )
        k, v = append(write, self.layout)
        return dataclasses.replace(self, k=k, v=v)

    def read(
        self, slots: ArrayLike, page_table: ArrayLike | None = None, *, layer: ArrayLike | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The real keys and values, `[B, T, K, H]`, at `slots` `[B, T]` of each sequence.

        They have the cache's dtype, or float32 if that has 8 bits. A slot that `append` would drop gives zeros.
        A latent cache's values have `value_dim` numbers.
        """
        geometry = geometry_of(self)
        slots = integers("slots", slots, ("B", "T"))
        table = arguments.page_table(page_table, slots.shape[0], geometry.pages)
        where = slots, self.k, self.v, table, arguments.layer(layer, geometry.layers)
        key, value = read(Read(*where, *scales_of(self, geometry)), self.layout)
        return key, key[..., : self.value_dim] if value is None else value

    def move(
        self, source_slots: ArrayLike, destination_slots: ArrayLike, page_table: ArrayLike | None = None
    ) -> Self:
        """Copies tokens between slots, `[B, T]`, of each sequence, in every layer.

        All are read before any is written. A pair with a slot that `append` would drop is skipped.
        """
        geometry = geometry_of(self)
        sources = integers("source_slots", source_slots, ("B", "T"))
        destinations = integers("destination_slots", destination_slots, sources.shape)
        table = arguments.page_table(page_table, sources.shape[0], geometry.pages)
        move = lambda pool: pools.move(pool, self.layout, sources, destinations, table)
        return dataclasses.replace(self, k=move(self.k), v=None if self.v is None else move(self.v))


def _flatten(cache: KVCache) -> tuple[list[tuple[jax.tree_util.GetAttrKey, object]], tuple[object, ...]]:
    """Users' exports hold the static part, so for a cache with values it is the layout alone."""
    arrays = [
        (jax.tree_util.GetAttrKey(name), getattr(cache, name)) for name in ("k", "v", "k_scale", "v_scale")
    ]
    return arrays, (cache.layout,) if cache.value_dim is None else (cache.layout, cache.value_dim)


jax.tree_util.register_pytree_with_keys(KVCache, _flatten, lambda static, arrays: KVCache(*arrays, *static))


def geometry_of(cache: KVCache) -> Geometry:
    """Checks the pools."""
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, such as KVCache(k, v); got {type(cache).__name__}")
    if cache.value_dim is not None and not (cache.v is None and cache.v_scale is None):
        raise ValueError("a cache with value_dim takes its values from k, so its v and v_scale must be None")
    if cache.value_dim is None and cache.v is None:
        raise TypeError("cache.v must be an array; got None, which needs value_dim")
    k, v = cache.k, cache.k if cache.v is None else cache.v
    for name, pool in (("cache.k", k), ("cache.v", v)):
        if not hasattr(pool, "dtype"):
            raise TypeError(f"{name} must be an array; got {type(pool).__name__}")
        _check_dtype(f"the dtype of {name}", pool.dtype)
    if k.dtype != v.dtype:
        raise TypeError(f"cache.k and cache.v must have one dtype; got {k.dtype} and {v.dtype}")
    if k.ndim not in (4, 5) or k.shape != v.shape:
        page = "K, page_size" if cache.layout == "HND" else "page_size, K"
        raise ValueError(
            f"cache.k and cache.v must both be [pages, {page}, H] or [layers, pages, {page}, H]; "
            f"got {k.shape} and {v.shape}"
        )
    pages, page_size, kv_heads, head_dim = k.shape[-4:]
    if cache.value_dim is not None and not is_symbolic(head_dim) and cache.value_dim > head_dim:
        raise ValueError(f"value_dim must be at most the keys' {head_dim} numbers; got {cache.value_dim}")
    if cache.layout == "HND":
        page_size, kv_heads = kv_heads, page_size
    return Geometry(k.shape[0] if k.ndim == 5 else None, pages, page_size, kv_heads, head_dim)


def scales_of(cache: KVCache, geometry: Geometry) -> list[jax.Array | None]:
    """`k_scale` and `v_scale` as `[1, layers or 1, K or 1]`."""
    layers, heads = geometry.layers, geometry.kv_heads
    shapes = [(), (heads,)] if layers is None else [(), (layers, 1), (layers, heads)]

    def checked(name: str, value: ArrayLike) -> jax.Array:
        scale = reals(name, value)
        if scale.shape not in shapes:
            raise ValueError(f"{name} must have one of the shapes {shapes}; got {scale.shape}")
        return scale.reshape((1,) * (3 - scale.ndim) + scale.shape)

    scales = {"k_scale": cache.k_scale, "v_scale": cache.v_scale}
    return [None if value is None else checked(name, value) for name, value in scales.items()]


def _check_dtype(name: str, dtype: jnp.dtype) -> None:
    if dtype not in _DTYPES:
        raise TypeError(f"{name} must be one of {', '.join(map(str, _DTYPES))}; got {dtype}")
