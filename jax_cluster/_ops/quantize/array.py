"""`Quantized`, and the form in which the products take it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_cluster._runtime.arguments import as_array, cdiv, refusing_gradient, static_count
from jax_cluster._runtime.promotion import standard_promotion
from jax_cluster._runtime.types import Shape

Block = tuple[int | None, ...]
INTEGER_CODES = tuple(map(jnp.dtype, (jnp.int8, jnp.int4, jnp.uint4)))
FLOAT8, FLOAT4 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float4_e2m1fn)
CODES = (*INTEGER_CODES, FLOAT8, FLOAT4)
_ARRAYS = ("values", "scales", "zero_points")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """An array whose real value is `(values - zero_points) * scales`, with one scale for each block. A pytree.

    Attributes:
      values: int8, int4, uint4, float8_e4m3fn or float4_e2m1fn.
      scales: Of any floating-point type, with the rank of `values` and an entry for each block.
      zero_points: None, or numbers with the shape of `scales`.
      block: A block's sizes along the last axes, along which the last block may be partial. Any other axis, and one
        whose size here is None, is divided evenly among its scales.
    """

    values: jax.Array
    scales: jax.Array
    zero_points: jax.Array | None = None
    block: Block | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", None if self.block is None else block_sizes(self.block))
        # Trees of shardings or of axes have this class too, so a product checks once more.
        if all(hasattr(x, "dtype") and hasattr(x, "shape") for x in jax.tree.leaves(self)):
            _check(self, "a Quantized")

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def dtype(self) -> np.dtype:
        """That of `values`."""
        return self.values.dtype

    @standard_promotion()
    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The real values, computed in float32 or wider and rounded once."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a floating-point type; got {jnp.dtype(dtype)}")
        x = checked("the Quantized", self)
        return on_any_mesh(lambda x: _real_values(x, full_block(x), jnp.dtype(dtype)), x, x.values)

    def tree_flatten(self) -> tuple[tuple[object, ...], Block | None]:
        """Every call of a compiled model runs this for each weight, so it makes no keys."""
        return (self.values, self.scales, self.zero_points), self.block

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], Block | None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _ARRAYS], self.block

    @classmethod
    def tree_unflatten(cls, block: Block | None, arrays: Sequence[object]) -> Self:
        """Without the checks: JAX's transformations put in placeholders, and arrays with further axes."""
        self = object.__new__(cls)
        vars(self).update(zip(_ARRAYS, arrays, strict=True), block=block)
        return self


Factor = jax.Array | Quantized


def block_sizes(block: object) -> Block:
    if not isinstance(block, tuple | list):
        raise TypeError(f"block must be a tuple of sizes, such as (128, 1); got {block!r}")
    return tuple(None if size is None else static_count("a size in block", size, least=1) for size in block)


def check_code_dtype(name: str, dtype: np.dtype) -> None:
    if dtype not in CODES:
        raise TypeError(f"{name} must be one of {', '.join(x.name for x in CODES)}; got {dtype}")


def _check(x: Quantized, name: str) -> None:
    if x.values is None or x.scales is None:
        raise TypeError(f"{name} must have values and scales; got None")
    check_code_dtype(f"the values of {name}", x.values.dtype)
    if not jnp.issubdtype(x.scales.dtype, jnp.floating):
        raise TypeError(f"the scales of {name} must be floating-point; got dtype {x.scales.dtype}")
    if x.block and len(x.block) > x.ndim:
        raise ValueError(f"block={x.block} has more axes than the values of {name}, of shape {x.shape}")
    shapes = f"got values of shape {x.shape} and scales of shape {x.scales.shape}"
    if x.scales.ndim != x.ndim:
        raise ValueError(f"the scales of {name} must have the rank of its values; {shapes}")
    for axis, (length, count, size) in enumerate(_axes(x)):
        if size is not None and count != cdiv(length, size):
            raise ValueError(
                f"with block={x.block}, {name} needs {cdiv(length, size)} scales along axis {axis}; {shapes}"
            )
        if size is None and (length % count if count else length):
            raise ValueError(
                f"the scales of {name} must divide axis {axis} evenly, or block must give its size; {shapes}"
            )
    if x.zero_points is not None:
        if not any(jnp.issubdtype(x.zero_points.dtype, kind) for kind in (jnp.integer, jnp.floating)):
            raise TypeError(f"the zero_points of {name} must be real numbers; got {x.zero_points.dtype}")
        if x.zero_points.shape != x.scales.shape:
            raise ValueError(
                f"the zero_points of {name} must have the shape of its scales, {x.scales.shape}; "
                f"got {x.zero_points.shape}"
            )


def checked(name: str, x: Quantized) -> Quantized:
    """With JAX arrays, which refuse to be differentiated."""
    x = jax.tree.map(lambda y: as_array(f"each part of {name}", y, jnp.number, "an array of numbers"), x)
    _check(x, name)
    is_traced = lambda y: isinstance(y, jax.core.Tracer) and jnp.issubdtype(y.dtype, jnp.floating)
    message = (
        f"{name} is quantised, and so has no gradient; differentiate with respect to the other arguments, "
        "or pass it through jax.lax.stop_gradient"
    )
    return jax.tree.map(lambda y: refusing_gradient(message, y) if is_traced(y) else y, x)


def _axes(x: Quantized) -> Iterator[tuple[int, int, int | None]]:
    """Each axis's length, its number of scales, and its entry of `block`."""
    block = x.block or ()
    return zip(x.shape, x.scales.shape, (None,) * (x.ndim - len(block)) + block, strict=True)


def full_block(x: Quantized) -> Shape:
    """A block's size along every axis."""
    return tuple(size or (length // count if count else 1) for length, count, size in _axes(x))


def spread(per_block: jax.Array, block: Shape, shape: Shape) -> jax.Array:
    """Each block's number at each of its entries, or at one where it has a whole axis to itself."""
    for axis, (size, length) in enumerate(zip(block, shape, strict=True)):
        if size != 1 and per_block.shape[axis] != 1:
            per_block = jax.lax.slice_in_dim(jnp.repeat(per_block, size, axis), 0, length, axis=axis)
    return per_block


def _real_values(x: Quantized, block: Shape, dtype: np.dtype) -> jax.Array:
    wide = dtype if dtype.itemsize > 4 else jnp.dtype(jnp.float32)
    everywhere = lambda y: spread(y.astype(wide), block, x.shape)
    codes = x.values.astype(wide)
    codes = codes if x.zero_points is None else codes - everywhere(x.zero_points)
    return (codes * everywhere(x.scales)).astype(dtype)


def on_any_mesh[Tree, Result](function: Callable[[Tree], Result], x: Tree, like: jax.Array) -> Result:
    """`function(x)`, with results sharded as `like` where they divide. Blocks defeat an Explicit mesh's rules."""
    sharding = jax.typeof(like).sharding
    if not any(sharding.spec):
        return function(x)

    def sharding_of(result: jax.ShapeDtypeStruct) -> jax.NamedSharding:
        parts = np.floor_divide(like.shape, np.maximum(sharding.shard_shape(like.shape), 1)).tolist()
        kept = zip(sharding.spec, result.shape, parts, strict=True)
        return sharding.update(spec=jax.P(*(None if n % max(m, 1) else name for name, n, m in kept)))

    shapes = jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), x)
    out_sharding = jax.tree.map(sharding_of, jax.eval_shape(function, shapes))
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(function, out_sharding=out_sharding)(x)


def as_matrices(name: str, x: Quantized) -> Quantized:
    """The products' form. Each matrix has scales of its own, and `block` has a size only where the last is partial."""
    x = checked(name, x)
    if x.ndim < 2:
        raise ValueError(f"{name} is quantised, and so must have at least two axes; got shape {x.shape}")
    leading = full_block(x)[:-2]

    def for_each_matrix(y: jax.Array) -> jax.Array:
        y = spread(y, (*leading, 1, 1), x.shape)
        return jnp.broadcast_to(y, (*x.shape[:-2], *y.shape[-2:]))

    partial = tuple(
        None if size is None or count == 1 or length % size == 0 else size
        for length, count, size in list(_axes(x))[-2:]
    )
    per_block = x.scales, x.zero_points
    if x.scales.shape[:-2] != x.shape[:-2]:
        per_block = on_any_mesh(lambda y: jax.tree.map(for_each_matrix, y), per_block, x.values)
    return Quantized.tree_unflatten(partial, (x.values, *per_block))


def transposed[Matrices: Factor](x: Matrices) -> Matrices:
    """Swaps the last two axes of an array, or of a `Quantized` in the products' form."""
    if not isinstance(x, Quantized):
        return x.mT  # type: ignore[return-value]
    arrays = jax.tree.map(lambda y: y.mT, (x.values, x.scales, x.zero_points))
    return x.tree_unflatten(x.block and x.block[::-1], arrays)


@standard_promotion()
def real(x: Factor, dtype: DTypeLike) -> jax.Array:
    """Of a factor in the products' form, whose leading axes may broadcast."""
    if not isinstance(x, Quantized):
        return x.astype(dtype)
    block = (*[1] * (x.ndim - 2), *full_block(x)[-2:])
    return on_any_mesh(lambda x: _real_values(x, block, jnp.dtype(dtype)), x, x.values)


def with_leading_axes[Matrices: Factor](x: Matrices, count: int) -> Matrices:
    return jax.tree.map(lambda y: jax.lax.expand_dims(y, range(count)), x)


def described(x: Factor | None) -> jax.Array | str | None:
    """For an autotune key, or to compare formats."""
    if not isinstance(x, Quantized):
        return x
    arrays = "/".join(f"{y.dtype}{list(y.shape)}" for y in jax.tree.leaves(x))
    return f"{arrays} in blocks of {list(full_block(x)[-2:])}"


def partial_blocks(x: Quantized, axes: str) -> dict[str, int]:
    """For `Launch.units`: of the last two named `axes`, the size of a block along each where the last is partial."""
    return {axis: size for axis, size in zip(axes.split()[-2:], x.block or (), strict=False) if size}
