"""`vmap` as one launch: the mapped axis becomes the major part of the batch."""

from collections.abc import Callable, Container, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_cluster._transforms.signature import Array, Signature

Run = Callable[..., Sequence[jax.Array]]


def run_mapped(
    run: Run,
    signature: Signature,
    per_example: Container[str],
    operands: Sequence[jax.Array],
    mapped: Sequence[bool],
) -> Sequence[jax.Array]:
    """The results for each index of the leading axis that the `mapped` operands have."""
    count = next(len(x) for x, is_mapped in zip(operands, mapped, strict=True) if is_mapped)
    varying = [array for array, is_mapped in zip(signature.operands, mapped, strict=True) if is_mapped]
    if count == 0 or any("batch" not in array.axes for array in (*varying, *signature.results)):
        return _one_at_a_time(run, operands, mapped)

    def fold(x: jax.Array, array: Array, is_mapped: bool) -> jax.Array:
        if not is_mapped:
            if array.size("batch") == 1 and array.name not in per_example:
                return x
            x = jnp.broadcast_to(x, (count, *x.shape))
        batch = array.axes.index("batch")
        return lax.collapse(jnp.moveaxis(x, 0, batch), batch, batch + 2)

    def unfold(x: jax.Array, array: Array) -> jax.Array:
        batch = array.axes.index("batch")
        return jnp.moveaxis(x.reshape(*array.shape[:batch], count, *array.shape[batch:]), batch, 0)

    return list(map(unfold, run(*map(fold, operands, signature.operands, mapped)), signature.results))


def _one_at_a_time(run: Run, operands: Sequence[jax.Array], mapped: Sequence[bool]) -> Sequence[jax.Array]:
    def one(slices: list[jax.Array | None]) -> Sequence[jax.Array]:
        return run(*(whole if part is None else part for whole, part in zip(operands, slices, strict=True)))

    return lax.map(one, [x if is_mapped else None for x, is_mapped in zip(operands, mapped, strict=True)])
