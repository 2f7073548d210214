"""What the operands of all launches on a cache have in common. They use the field names in `cache_axes`."""

from typing import NamedTuple

import jax

from jax_cluster._cache import pools
from jax_cluster._runtime.transforms.signature import ArrayAxes, CacheAxis, per_example
from jax_cluster._runtime.types import PyTree


def repeated[Arrays: NamedTuple](operands: Arrays, *, keep_shared: bool) -> Arrays:
    """With every batch axis as long as the first operand's. With `keep_shared`, those of size 1 may stay."""

    def repeat(name: str, arrays: PyTree) -> PyTree:
        stays = keep_shared and name not in ("key", "value", "joined")
        return jax.tree.map(lambda x: per_example(x, operands[0].shape[0], keep_shared=stays), arrays)

    batched = {name: repeat(name, x) for name, x in operands._asdict().items() if name not in ("k", "v")}
    return operands._replace(**batched)


def layered[Arrays: NamedTuple](operands: Arrays) -> Arrays:
    """With a layers axis on the pools. Outside a jit, that would copy them."""
    arrays = {name: getattr(operands, name) for name in ("k", "v")}
    return operands._replace(**jax.tree.map(pools.with_layers, arrays))


def cache_axes(page_table: jax.Array | None, layout: str) -> dict[str, ArrayAxes]:
    """The axes of the operands that describe a cache and the tokens that are new to it."""
    page = (CacheAxis.SLOT, "head")[:: -1 if layout == "HND" else 1]
    pool = ("layer", "batch" if page_table is None else CacheAxis.PAGE, *page, "dim")
    return {
        "k": pool,
        "v": pool,
        "page_table": ("batch", CacheAxis.PAGE_LIST),
        "layer": "batch",
        "k_scale": "batch layer head",
        "v_scale": "batch layer head",
        "key": "batch token head dim",
        "value": "batch token head dim",
    }
