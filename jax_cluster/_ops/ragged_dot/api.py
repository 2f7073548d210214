"""`ragged_dot` and `ragged_dot_general`."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cluster._ops.matmul import blocks
from jax_cluster._ops.matmul.arguments import check_flags, is_dot_algorithm, warn_of_conversion
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.operands import FLOAT8_DTYPES
from jax_cluster._ops.matmul.reference import accumulator_dtype
from jax_cluster._ops.quantize.array import Quantized, transposed, with_leading_axes
from jax_cluster._ops.ragged_dot import arguments, axes, vjp
from jax_cluster._ops.ragged_dot.groups import Groups
from jax_cluster._ops.ragged_dot.operands import Factors, Options
from jax_cluster._runtime.arguments import FLOATS, Integers, as_array, check_shape
from jax_cluster._runtime.dispatch import PALLAS, XLA, Implementation, choose
from jax_cluster._runtime.eager import compiled_when_eager
from jax_cluster._runtime.guard import guarded

_Sharding = jax.NamedSharding | jax.P | None


@compiled_when_eager("precision")
def ragged_dot(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Quantized,
    group_sizes: Integers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Integers | None = None,
    out_sharding: _Sharding = None,
    *,
    transpose_rhs: bool = False,
    bias: ArrayLike | None = None,
    config: MatmulConfig | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows by its own weights, like `jax.lax.ragged_dot`.

    Rows in no group are 0 and get a zero gradient, as do an empty group's weights. A NaN stays within its group.

    Args:
      lhs: `[M, K]`.
      rhs: `[G, K, N]`. The kernels take both in bfloat16 or both in float16, or `Quantized` as in `matmul`.
      group_sizes: `[G]` integers, which may be traced. A negative size counts as 0, and groups are cut at M.
      precision: As in `jax.lax`. Products of 16-bit numbers are exact, and are always summed in float32.
      preferred_element_type: The result's dtype. By default that of the operands.
      group_offset: A scalar or `[1]`, which may be traced. `rhs` then holds the groups from this one on, of a
        `group_sizes` that may be longer.
      out_sharding: The result's, on a mesh with Explicit axes.
      transpose_rhs: `rhs` is `[G, N, K]`.
      bias: `[G, N]`, added to each group's rows before they are rounded.
      config: The forward kernel's `tile_m`, `tile_n`, `stages` and `cluster_n`.
      implementation: None runs the kernel where it can and XLA elsewhere, "kernel" raises where it cannot,
        and "xla" is the plain definition.

    Returns:
      `[M, N]`.
    """
    check_flags(transpose_rhs=transpose_rhs)
    lhs, rhs = arguments.factors(lhs, rhs)
    m, k = check_shape("lhs", lhs, ("M", "K")).shape
    check_shape("rhs", rhs, ("G", "N", k) if transpose_rhs else ("G", k, "N"))
    count, n = rhs.shape[0], rhs.shape[1 if transpose_rhs else 2]
    sizes = check_shape("group_sizes", arguments.group_sizes(group_sizes), ("G",))
    arguments.check_group_count(sizes, count, has_offset=group_offset is not None)
    if bias is not None:
        bias = check_shape("bias", as_array("bias", bias, jnp.number, "an array of numbers"), (count, n))[
            None
        ]
    options = _options(lhs, rhs, precision, preferred_element_type, config)
    options = dataclasses.replace(options, transpose_b=bool(transpose_rhs))
    groups = Groups.of_sizes(sizes[None], _offset(group_offset), count, m)
    factors = Factors(with_leading_axes(lhs, 2), with_leading_axes(rhs, 1), bias=bias)
    return _placed(_multiply("ragged_dot", factors, groups, options, implementation)[0, 0], out_sharding)


@compiled_when_eager("precision")
def ragged_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: Integers,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Integers | None = None,
    out_sharding: _Sharding = None,
    *,
    config: MatmulConfig | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`jax.lax.ragged_dot_general`, with a gradient in each of its modes. The other arguments are `ragged_dot`'s.

    No operand is copied if its batch axes lead, and its ragged or group axis comes next.
    """
    lhs, rhs = arguments.factor("lhs", lhs), arguments.factor("rhs", rhs)
    sizes, offset, numbers = (
        arguments.group_sizes(group_sizes),
        _offset(group_offset),
        ragged_dot_dimension_numbers,
    )
    shape = axes.result_shape(lhs, rhs, sizes, numbers, has_offset=offset is not None)
    options = _options(lhs, rhs, precision, preferred_element_type, config)
    dtype, x = options.out_dtype, axes.reduced(lhs, rhs, sizes, offset, numbers)
    options = dataclasses.replace(
        options,
        transpose_a=x.transpose_a,
        transpose_b=x.transpose_b,
        out_dtype=dtype if x.terms == 1 else accumulator_dtype(dtype),
    )
    out = _multiply("ragged_dot_general", x.factors, x.groups, options, implementation)
    return _placed(
        axes.restored(out, x, shape).astype(dtype) if out.size else jnp.zeros(shape, dtype), out_sharding
    )


def _offset(group_offset: Integers | None) -> jax.Array | None:
    return None if group_offset is None else arguments.first_index("group_offset", group_offset)


def _options(
    lhs: jax.Array,
    rhs: jax.Array,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    config: MatmulConfig | None,
) -> Options:
    arguments.check_config(config)
    return Options(
        name="ragged_dot_forward",
        out_dtype=arguments.result_dtype(lhs, rhs, precision, preferred_element_type),
        on_kernel=False,
        precision=tuple(precision) if isinstance(precision, list) else precision,
        config=config,
    )


def _multiply(
    operation: str, x: Factors, groups: Groups, options: Options, implementation: Implementation
) -> jax.Array:
    def obstacle() -> str | None:
        if is_dot_algorithm(options.precision):
            return f"precision names an algorithm, {options.precision}"
        batch, _, rows, width = x.a.shape
        widths = width, x.b.shape[2 if options.transpose_b else 3]
        dtypes = arguments.dtype_obstacle({"lhs": x.a, "rhs": x.b}, options.out_dtype)
        if x.is_quantized:
            dtypes = blocks.obstacle(("lhs", "rhs"), x.a, x.b, (False, options.transpose_b))
            dtypes = dtypes or arguments.output_obstacle(options.out_dtype)
        return dtypes or arguments.size_obstacle(batch, groups.number, rows, widths)

    if not x.is_quantized:
        warn_of_conversion(operation, implementation, lhs=x.a, rhs=x.b)
    if x.bias is not None and not jnp.can_cast(
        x.bias.dtype, accumulator_dtype(options.out_dtype), "same_kind"
    ):
        raise TypeError(f"bias is {x.bias.dtype}, which cannot be added to a product in {options.out_dtype}")
    if choose(operation, implementation, [PALLAS.unless(obstacle), XLA]) == "xla":
        return vjp.product(x, groups, options)
    if x.bias is not None and x.bias.dtype not in FLOATS:
        x = x._replace(bias=x.bias.astype(jnp.float32))
    if x.a.dtype in FLOAT8_DTYPES and not options.transpose_b:  # As in `matmul`.
        x, options = x._replace(b=transposed(x.b)), dataclasses.replace(options, transpose_b=True)
    options = dataclasses.replace(options, on_kernel=True, precision=None)
    return vjp.product(guarded(x, operation, implementation), groups, options)


def _placed(out: jax.Array, sharding: _Sharding) -> jax.Array:
    return out if sharding is None else jax.reshard(out, sharding)
