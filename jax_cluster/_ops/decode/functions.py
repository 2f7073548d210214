"""A `score_mod` and a `mask_mod` on a cache. Their operands broadcast to `[batch, sequence, head, token, slot]`.

The axis of sequences is for a packed batch, and there only for what depends on the key and not on the query.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jax_cluster._cache import pools
from jax_cluster._ops.attention import mods
from jax_cluster._ops.decode.new_tokens import NewTokens
from jax_cluster._ops.decode.operands import Operands, Options, operation_of
from jax_cluster._ops.decode.packed import Packing
from jax_cluster._runtime.dispatch import Implementation
from jax_cluster._runtime.promotion import standard_promotion
from jax_cluster._runtime.transforms.sharding import replicated


@standard_promotion()
def with_functions(
    x: Operands, options: Options, implementation: Implementation, **functions: mods.Function | None
) -> tuple[Operands, Options]:
    """The `functions` are `score_mod` and `mask_mod`."""
    for name, function in functions.items():
        if function is not None:
            mod, operands, cause = mods.trace(name, function, *_indices(x, options))
            if cause and not mod.obstacle:
                mods.report_whole_array(operation_of(x), cause, implementation)
            x = x._replace(**{name.replace("mod", "operands"): operands})  # type: ignore[arg-type]
            options = dataclasses.replace(options, **{name: mod})  # type: ignore[arg-type]
    return x, options


def _indices(x: Operands, options: Options) -> tuple[list[jax.Array], list[jax.Array]]:
    """b, n, q and k: for a value that depends on the query, and for one that does not."""
    names = "lengths", "query_lengths", "draft_mask", "query_starts", "page_table"
    x = x._replace(**jax.tree.map(replicated, {name: getattr(x, name) for name in names}))
    batch, _, heads, _ = x.query.shape
    along = lambda axis, size: jnp.arange(size, dtype=jnp.int32).reshape(-1, *[1] * (4 - axis))[
        (None,) * axis
    ]
    n, k = along(2, heads), along(4, pools.capacity_of(x.k, options.layout, x.page_table))
    per_token = lambda y: y.reshape(batch, 1, 1, x.query.shape[1], 1)
    if x.query_starts is not None:
        packing = Packing(x)
        b, q = per_token(packing.token_owners()[0]), per_token(packing.token_slots())
        return [b, n, q, k], [along(1, x.lengths.shape[1]), n, q, k]
    new = NewTokens(x)
    if x.draft_mask is not None:
        k = new.positions_at(k[0, 0, 0])[:, None, None, None]
    indices = [along(0, batch), n, per_token(new.positions), k]
    return indices, indices
