"""The checks of the grouped products' arguments, and the calls that their kernels cannot take."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cluster._ops.matmul import arguments as dense
from jax_cluster._ops.matmul import limits
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.operands import FLOAT32, HALF_DTYPES
from jax_cluster._ops.quantize.array import Quantized
from jax_cluster._runtime.arguments import SYMBOLIC_SIZE, Integers, is_symbolic, saturated_int32
from jax_cluster._runtime.transforms.sharding import replicated

TALLEST_TILE = 256  # That of one wgmma.


def factor(name: str, value: ArrayLike) -> jax.Array:
    x = dense.number_array(name, value)
    if not jnp.issubdtype(x.dtype, jnp.number):
        raise TypeError(f"{name} must hold numbers; got dtype {x.dtype}")
    return dense.refusing_float8_gradients(name, x)


def factors(lhs: ArrayLike | Quantized, rhs: ArrayLike | Quantized) -> list[jax.Array]:
    if isinstance(lhs, Quantized) or isinstance(rhs, Quantized):
        return dense.factors("ragged_dot", None, lhs=lhs, rhs=rhs)
    return [factor("lhs", lhs), factor("rhs", rhs)]


def group_sizes(value: Integers) -> jax.Array:
    sizes = replicated(saturated_int32("group_sizes", value))
    if not sizes.ndim:
        raise ValueError("group_sizes must have a size for each group; got a scalar")
    return sizes


def check_group_count(sizes: jax.Array, groups: int, has_offset: bool) -> None:
    count = sizes.shape[-1]
    if count != groups and not (has_offset and (is_symbolic(count, groups) or count > groups)):
        wanted = "at least" if has_offset else "exactly"
        raise ValueError(
            f"group_sizes must have {wanted} the {groups} groups of rhs; got shape {sizes.shape}"
        )


def first_index(name: str, value: Integers) -> jax.Array:
    """A scalar, from a scalar or `[1]`."""
    index = saturated_int32(name, value)
    if index.shape not in ((), (1,)):
        raise ValueError(f"{name} must be a scalar or have shape [1]; got shape {index.shape}")
    return index.reshape(())


def result_dtype(
    lhs: jax.Array, rhs: jax.Array, precision: lax.PrecisionLike, preferred_element_type: DTypeLike | None
) -> np.dtype:
    """That of `lax.dot`, which also raises for what it refuses. With a `Quantized` it is that of `matmul`."""
    vectors = [jax.ShapeDtypeStruct((1,), x.dtype) for x in (lhs, rhs)]
    if isinstance(lhs, Quantized) or isinstance(rhs, Quantized):
        vectors = [jax.ShapeDtypeStruct((1,), dense.result_dtype(None, dense.common_dtype(lhs, rhs)))] * 2
    for name, value in (("precision", precision), ("preferred_element_type", preferred_element_type)):
        try:
            result = jax.eval_shape(lambda a, b: lax.dot(a, b, **{name: value}), *vectors)  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}={value!r} does not suit {lhs.dtype} by {rhs.dtype}: {error}") from None
    return result.dtype


def check_config(config: MatmulConfig | None) -> None:
    dense.check_config(config)
    if config is None:
        return
    tile_m = min(config.tile_m, TALLEST_TILE)
    if config != dataclasses.replace(config, tile_m=tile_m, cluster_m=1, cluster_k=1, split_k=1):
        raise ValueError(
            f"config may set only tile_m, up to {TALLEST_TILE}, tile_n, stages and cluster_n; got {config}"
        )


def dtype_obstacle(operands: dict[str, jax.Array], out_dtype: np.dtype) -> str | None:
    dtypes = {x.dtype for x in operands.values()}
    if len(dtypes) > 1 or not dtypes <= set(HALF_DTYPES):
        given = ", ".join(f"{name} is {x.dtype}" for name, x in operands.items())
        return f"{given}, and the kernel takes all in bfloat16 or all in float16"
    return output_obstacle(out_dtype)


def output_obstacle(out_dtype: np.dtype) -> str | None:
    if out_dtype not in (*HALF_DTYPES, FLOAT32):
        return f"the output is {out_dtype}, and the kernel writes bfloat16, float16 and float32"
    return None


def size_obstacle(batch: int, groups: int, rows: int, widths: tuple[int, int]) -> str | None:
    """For a product and its gradients, whose groups' weights have these two `widths`."""
    if is_symbolic(batch, groups, rows, *widths):
        return SYMBOLIC_SIZE
    padded_rows = rows + groups * TALLEST_TILE  # Each group may end with a tile that is nearly empty.
    return (
        limits.obstacle((batch,), padded_rows, *widths, None)
        or limits.obstacle((batch,), padded_rows, *widths[::-1], None)
        or limits.obstacle((batch, groups), *widths, 1, None)
    )
