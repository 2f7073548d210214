"""Conversions and checks that the operations' arguments share."""

import functools
import math
import numbers
import operator
from collections.abc import Sequence
from typing import NoReturn, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_cluster._runtime.types import PyTree

Integers = ArrayLike | list[ArrayLike] | tuple[ArrayLike, ...]

FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)
INT32_MAX = 2**31 - 1
SYMBOLIC_SIZE = "a size is symbolic, and the kernel is planned for known ones"


def as_array(name: str, value: object, kind: DTypeLike, description: str) -> jax.Array:
    """`value` as an array whose dtype is of `kind`, such as `jnp.floating`."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be {description}; got {type(value).__name__}") from error
    if not jnp.issubdtype(array.dtype, kind):
        raise TypeError(f"{name} must be {description}; got dtype {array.dtype}")
    return array


def saturated_int32(name: str, value: Integers) -> jax.Array:
    """Integers of any type as int32. Those that do not fit become ±INT32_MAX instead of wrapping."""
    if isinstance(value, int) and not isinstance(value, bool):
        value = max(-INT32_MAX, min(value, INT32_MAX))
    on_host = not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    array = np.asarray(value) if on_host else jnp.asarray(value)  # JAX would wrap NumPy's int64.
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers; got dtype {array.dtype}")
    if array.size:
        limits = jnp.iinfo(array.dtype)
        array = array.clip(max(limits.min, -INT32_MAX), array.dtype.type(min(limits.max, INT32_MAX)))
    return jnp.asarray(array.astype(np.int32))


def check_shape(name: str, array: jax.Array, shape: Sequence[int | str]) -> jax.Array:
    """A string in `shape` stands for any size."""
    if array.ndim != len(shape) or any(
        not isinstance(wanted, str) and wanted != size
        for wanted, size in zip(shape, array.shape, strict=True)
    ):
        wanted = f"have shape [{', '.join(map(str, shape))}]" if shape else "be a scalar"
        raise ValueError(f"{name} must {wanted}; got shape {array.shape}")
    return array


def integers(name: str, value: Integers, shape: Sequence[int | str]) -> jax.Array:
    if isinstance(value, jax.Array) and value.dtype == jnp.int32:  # Converting it would cost a kernel.
        return check_shape(name, value, shape)
    return check_shape(name, saturated_int32(name, value), shape)


def per_sequence(name: str, value: Integers, batch: int) -> jax.Array:
    """Integers `[B]`, or `[1]` from a scalar that all sequences share."""
    is_scalar = not isinstance(value, list | tuple) and np.ndim(value) == 0
    return integers(name, value, ())[None] if is_scalar else integers(name, value, (batch,))


def reals(name: str, value: ArrayLike) -> jax.Array:
    array = as_array(name, value, jnp.number, "a real number or an array of them")
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real; got dtype {array.dtype}")
    return array.astype(jnp.float32)


def real_scalar(name: str, value: ArrayLike | None) -> jax.Array | None:
    return None if value is None else check_shape(name, reals(name, value), ())[None]


def floats(name: str, value: ArrayLike) -> jax.Array:
    """In bfloat16, float16 or float32."""
    array = as_array(name, value, jnp.floating, "a floating-point array")
    return array if array.dtype in FLOATS else array.astype(jnp.float32)


def wide_floats(name: str, value: ArrayLike) -> jax.Array:
    """Of 16 bits or more."""
    x = as_array(name, value, jnp.floating, "a floating-point array")
    if x.dtype.itemsize < 2:
        raise TypeError(f"{name} must have at least 16 bits; got dtype {x.dtype}")
    return x


def static_count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer; got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")
    return operator.index(value)


def soft_cap(value: float | None, name: str = "logits_soft_cap") -> float | None:
    if value is None:
        return None
    if isinstance(value, jax.core.Tracer | str) or np.ndim(value):
        raise TypeError(f"{name} must be a number that is known at trace time, or None; got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, or None; got {value}")
    return float(value)


def cdiv[Size: (int, jax.Array)](size: Size, unit: int) -> Size:
    """How many units cover `size`."""
    return -(-size // unit)


def is_static(value: object) -> TypeGuard[float]:
    """Whether `value` is one number known at trace time, as opposed to a JAX array."""
    return isinstance(value, int | float | np.generic | np.ndarray) and np.ndim(value) == 0


def is_symbolic(*sizes: int) -> bool:
    """Whether `jax.export` has left any size open, so that it cannot be compared with a limit."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def symbolic_obstacle(*arrays: PyTree) -> str | None:
    """For the kernel of a call with these pytrees of arrays."""
    return SYMBOLIC_SIZE if any(is_symbolic(*x.shape) for x in jax.tree.leaves(arrays)) else None


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def refusing_gradient(message: str, x: jax.Array) -> jax.Array:
    """`x`, whose derivative raises a `TypeError`."""
    return x


@refusing_gradient.defjvp
def _(message: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> NoReturn:
    raise TypeError(message)
