"""Checks of the products' arguments."""

from collections.abc import Callable
from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cluster._ops.matmul import elementwise
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.operands import FLOAT8_DTYPES, Recipe
from jax_cluster._ops.quantize.array import Factor, Quantized, as_matrices
from jax_cluster._runtime.arguments import refusing_gradient
from jax_cluster._runtime.dispatch import Implementation, warn_once

Activation = str | Callable[[jax.Array], jax.Array] | None


class ProductShapes(NamedTuple):
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    vector_axes: tuple[int, ...]  # Those of -2 and -1 that the result lacks, because an operand is a vector.

    @classmethod
    def of(
        cls,
        a: Factor,
        b: Factor,
        names: tuple[str, str],
        transpose_a: bool = False,
        transpose_b: bool = False,
    ) -> "ProductShapes":
        for name, x in zip(names, (a, b), strict=True):
            if x.ndim == 0:
                raise ValueError(f"{name} must have at least one axis; got a scalar")
        m, k = (1, a.shape[0]) if a.ndim == 1 else a.shape[-2:][:: -1 if transpose_a else 1]
        k_of_b, n = (b.shape[0], 1) if b.ndim == 1 else b.shape[-2:][:: -1 if transpose_b else 1]
        given = " and ".join(
            f"{name} of shape {x.shape}{f' with transpose_{side}=True' if transposed else ''}"
            for name, side, x, transposed in zip(names, "ab", (a, b), (transpose_a, transpose_b), strict=True)
        )
        if k != k_of_b:
            raise ValueError(
                f"the contracted axes must have the same size, not {k} and {k_of_b}; got {given}"
            )
        try:
            batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            raise ValueError(f"the axes before the last two must broadcast; got {given}") from None
        return cls(batch, m, n, k, (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))

    @property
    def result(self) -> tuple[int, ...]:
        return (
            *self.batch,
            *(size for axis, size in ((-2, self.m), (-1, self.n)) if axis not in self.vector_axes),
        )

    @property
    def as_batch(self) -> tuple[int, ...]:
        """The result's shape with the axes that vectors take away."""
        return *self.batch, self.m, self.n

    def as_matrices(self, a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
        return a[None] if -2 in self.vector_axes else a, b[:, None] if -1 in self.vector_axes else b

    def as_output_matrix(self, x: jax.Array | None) -> jax.Array | None:
        """`x`, which broadcasts to the result, with the axes that vectors take away."""
        if x is None or not self.vector_axes:
            return x
        return jnp.expand_dims(lax.expand_dims(x, range(len(self.result) - x.ndim)), self.vector_axes)

    def as_result(self, out: jax.Array) -> jax.Array:
        return out.squeeze(self.vector_axes)


def refuse_quantized(name: str, value: object) -> None:
    if isinstance(value, Quantized):
        raise TypeError(f"{name} cannot be a Quantized here; pass its dequantize(dtype)")


def number_array(name: str, value: object) -> jax.Array:
    refuse_quantized(name, value)
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex) and not hasattr(
        value, "__jax_array__"
    ):
        raise TypeError(f"{name} must be an array or a number; got {type(value).__name__}")
    try:
        return jnp.asarray(value)
    except TypeError as error:
        raise TypeError(f"{name} must hold numbers; got dtype {getattr(value, 'dtype', None)}") from error


def factors(
    operation: str, implementation: Implementation, **operands: ArrayLike | Quantized
) -> list[jax.Array]:
    """Like `promoted`. Each `Quantized` stays one, in the products' form, and takes no part in the promotion."""
    plain = {name: x for name, x in operands.items() if not isinstance(x, Quantized)}
    found = dict(zip(plain, promoted(operation, implementation, **plain), strict=True))
    for name, x in found.items():
        if len(plain) < len(operands) and not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"beside a Quantized, {name} must be floating-point; got dtype {x.dtype}")
    return [as_matrices(name, x) if isinstance(x, Quantized) else found[name] for name, x in operands.items()]  # type: ignore[misc]


def common_dtype(*operands: Factor) -> np.dtype:
    """What `result_dtype` goes by. Without a plain operand it is float8, whose products are bfloat16."""
    return next((x.dtype for x in operands if not isinstance(x, Quantized)), FLOAT8_DTYPES[0])


def check_recipe(recipe: object, **operands: Factor) -> None:
    if recipe is None:
        return
    names = get_args(get_args(Recipe)[0])
    if not isinstance(recipe, str) or recipe not in names:
        raise ValueError(f'recipe must be None, "{names[0]}" or "{names[1]}"; got {recipe!r}')
    for name, x in operands.items():
        if isinstance(x, Quantized) or not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize < 2:
            kind = "a Quantized" if isinstance(x, Quantized) else x.dtype
            raise TypeError(f"a recipe quantises floats of 16 bits or more, and {name} is {kind}")


def promoted(operation: str, implementation: Implementation, **operands: ArrayLike) -> list[jax.Array]:
    """The operands in one dtype, except that the two float8 types may be mixed."""
    arrays = {name: number_array(name, value) for name, value in operands.items()}
    if all(x.dtype in FLOAT8_DTYPES for x in arrays.values()):
        return [refusing_float8_gradients(name, x) for name, x in arrays.items()]
    try:
        dtype = jnp.result_type(*arrays.values())
    except ValueError as error:
        given = ", ".join(f"{name} is {x.dtype}" for name, x in arrays.items())
        raise TypeError(f"the operands have no common dtype ({given}); cast them to one") from error
    warn_of_conversion(operation, implementation, **arrays)
    return [refusing_float8_gradients(name, x.astype(dtype)) for name, x in arrays.items()]


def warn_of_conversion(operation: str, implementation: Implementation, **operands: jax.Array) -> None:
    """Integers among floats look like a quantised product, which would read less memory. This one reads more."""
    floats = [x.dtype for x in operands.values() if jnp.issubdtype(x.dtype, jnp.floating)]
    for name, x in operands.items():
        if floats and jnp.issubdtype(x.dtype, jnp.integer) and implementation != "xla":
            warn_once(
                f"jax_cluster.{operation} has no product of {floats[0]} by {x.dtype}, so it converts the whole "
                f"of {name} to floats on every call. If {name} is a weight, convert it once, or make it a Quantized.",
                UserWarning,
            )


def refusing_float8_gradients(name: str, x: jax.Array) -> jax.Array:
    message = (
        f"{name} is {x.dtype}, which has no gradient here; differentiate a bfloat16 or float16 product, "
        f"or pass {name} through jax.lax.stop_gradient"
    )
    return refusing_gradient(message, x) if x.dtype in FLOAT8_DTYPES and isinstance(x, jax.core.Tracer) else x


def broadcastable(name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    if value is None:
        return None
    x = number_array(name, value)
    if jnp.iscomplexobj(x):
        raise TypeError(f"{name} must be real; got dtype {x.dtype}")
    if x.ndim > len(shape) or any(
        size not in (1, wanted) for size, wanted in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} must broadcast to {shape}; got shape {x.shape}")
    return x


def activation_function(activation: object) -> Callable[[jax.Array], jax.Array] | None:
    if activation is None or callable(activation):
        return activation
    if isinstance(activation, str) and activation in elementwise.NAMED:
        return elementwise.NAMED[activation]
    error = ValueError if isinstance(activation, str) else TypeError
    names = ", ".join(f'"{name}"' for name in elementwise.NAMED)
    raise error(f"activation must be None, {names} or an elementwise function; got {activation!r}")


def fused(
    name: str,
    given: object,
    function: Callable[..., jax.Array] | None,
    shape: tuple[int, ...],
    *,
    gated: bool,
) -> tuple[elementwise.Elementwise | None, str | None]:
    """The activation as the kernel runs it, or the obstacle to that."""
    if function is None:
        return None, None
    if isinstance(given, str):
        return elementwise.named(given, gated), None
    try:
        return elementwise.trace(function, 2 if gated else 1, shape, name), None
    except elementwise.NotFusable as cause:
        return None, f"{name} {cause}"


def gated_activation(
    activation: Activation, combine: Callable[..., jax.Array] | None, shape: tuple[int, ...]
) -> tuple[Callable[..., jax.Array], elementwise.Elementwise | None, str | None]:
    """The function of the two branches, and what `fused` makes of it."""
    function = elementwise.gate(activation_function(activation) or (lambda gate: gate))
    if combine is None:
        return function, *fused("activation", activation, function, shape, gated=True)
    if not callable(combine):
        raise TypeError(f"combine must be None or an elementwise function of (gate, up); got {combine!r}")
    return combine, *fused("combine", combine, combine, shape, gated=True)


def result_dtype(out_dtype: DTypeLike | None, operand_dtype: np.dtype) -> np.dtype | None:
    """None for integer operands, whose dtype an epilogue may change."""
    if out_dtype is None:
        if operand_dtype in FLOAT8_DTYPES:
            return jnp.dtype(jnp.bfloat16)
        return operand_dtype if jnp.issubdtype(operand_dtype, jnp.inexact) else None
    try:
        dtype = jax.dtypes.canonicalize_dtype(out_dtype)
    except TypeError:
        raise TypeError(f"out_dtype must be a dtype, such as jnp.float32; got {out_dtype!r}") from None
    if jnp.issubdtype(operand_dtype, jnp.inexact) and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"out_dtype must be a floating-point dtype for {operand_dtype} operands; got {dtype}")
    return dtype


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, known at trace time; got {value!r}")


def check_config(config: object) -> None:
    if config is not None and not isinstance(config, MatmulConfig):
        raise TypeError(f"config must be a MatmulConfig or None; got {config!r}")


def is_dot_algorithm(precision: object) -> bool:
    if isinstance(precision, str):
        precision = lax.DotAlgorithmPreset.__members__.get(precision)
    return (
        isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
        and precision != lax.DotAlgorithmPreset.DEFAULT
    )
