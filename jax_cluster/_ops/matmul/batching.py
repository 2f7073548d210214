"""Reduces NumPy's broadcasting of leading axes to the two, batch and group, that the kernel has."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_cluster._ops.matmul.operands import AXES, Operands

# How many trailing axes are an operand's own.
_OWN_AXES = {name: len(axes.split()) for name, axes in AXES.items()}


def with_two_batch_axes(operands: Operands, batch: tuple[int, ...]) -> Operands:
    """Splits `batch` in two. An operand is copied only if it broadcasts along some, not all, axes of one half."""
    present = {name: x for name, x in operands._asdict().items() if x is not None}
    leading = {}
    for name, x in present.items():
        shape = x.shape[: x.ndim - _OWN_AXES[name]]
        leading[name] = (1,) * (len(batch) - len(shape)) + shape

    def halves(name: str, cut: int) -> list[tuple[int, ...]]:
        sides = (slice(cut), slice(cut, None))
        return [leading[name][side] if math.prod(leading[name][side]) == 1 else batch[side] for side in sides]

    def elements(cut: int) -> int:
        own = {name: math.prod(x.shape[x.ndim - _OWN_AXES[name] :]) for name, x in present.items()}
        return sum(own[name] * math.prod(map(math.prod, halves(name, cut))) for name in present)

    cut = min(range(1, max(len(batch), 2)), key=elements)

    def flattened(name: str, x: jax.Array) -> jax.Array:
        own, (first, second) = x.shape[x.ndim - _OWN_AXES[name] :], halves(name, cut)
        if (*first, *second) != leading[name]:
            x = jnp.broadcast_to(x, (*first, *second, *own))
        return x.reshape(math.prod(first), math.prod(second), *own)

    return Operands(
        **{name: jax.tree.map(functools.partial(flattened, name), x) for name, x in present.items()}
    )


def with_examples_as_rows(x: Operands) -> tuple[Operands, Callable[[jax.Array], jax.Array]]:
    """One tall product, if all examples share the right operand. Also returns what parts its result again."""
    per_row = {name: y for name, y in x._asdict().items() if y is not None and AXES[name].startswith("row")}
    per_row = {name: y for name, y in per_row.items() if name == "a" or y.shape != (1, 1, 1)}
    others = [y for name, y in x._asdict().items() if y is not None and name not in per_row]
    rows, sharding = x.a.shape[:3], jax.typeof(x.a).sharding
    if rows[:2] == (1, 1) or any(y.shape[:2] != (1, 1) for y in others) or x.batch_shape != rows[:2]:
        return x, lambda out: out

    def reshaped(y: jax.Array, shape: tuple[int, ...], spec: tuple[object, ...]) -> jax.Array:
        whole_spec = jax.P(*spec, *jax.typeof(y).sharding.spec[3:])
        own = sharding.update(spec=whole_spec) if sharding.mesh.explicit_axes else None
        return jnp.reshape(y, (*shape, *y.shape[3:]), out_sharding=own)

    joined = None, None, tuple(jax.tree.leaves(tuple(sharding.spec[:3]))) or None
    tall = {
        name: reshaped(jnp.broadcast_to(y, (*rows, *y.shape[3:])), (1, 1, math.prod(rows)), joined)
        for name, y in per_row.items()
    }
    return x._replace(**tall), lambda out: reshaped(out, rows, tuple(sharding.spec[:3]))
