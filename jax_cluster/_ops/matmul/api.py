"""`matmul`, `gated_matmul` and `dot_general`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cluster._ops.matmul import arguments, blocks, limits, reference, vjp
from jax_cluster._ops.matmul.arguments import Activation
from jax_cluster._ops.matmul.batching import with_examples_as_rows, with_two_batch_axes
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.operands import FLOAT8_DTYPES, FLOAT32, HALF_DTYPES, Operands, Options, Recipe
from jax_cluster._ops.quantize.array import Quantized, transposed
from jax_cluster._runtime import guard
from jax_cluster._runtime.dispatch import PALLAS, XLA, Implementation, choose
from jax_cluster._runtime.eager import compiled_when_eager
from jax_cluster._runtime.transforms.sharding import varying_alike


@compiled_when_eager()
def matmul(
    a: ArrayLike | Quantized,
    b: ArrayLike | Quantized,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    scale_a: ArrayLike | None = None,
    scale_b: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    fast_accumulation: bool = False,
    recipe: Recipe = None,
    config: MatmulConfig | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(scale_a * scale_b * (a @ b) + bias) + residual`, accumulated in float32 and rounded once.

    Args:
      a: `[..., M, K]`. Leading axes broadcast, and a vector is promoted, as in `jnp.matmul`.
      b: `[..., K, N]`. The kernel takes bfloat16, float16, float8_e4m3fn and float8_e5m2. It also takes a
        `Quantized` beside 16-bit `a`, and a float8 `Quantized` for either beside float8.
      transpose_a: `a` is `[..., K, M]`.
      transpose_b: `b` is `[..., N, K]`. This is the one layout in which float8 needs no copy.
      scale_a: Broadcasts to `[..., M, 1]`.
      scale_b: Broadcasts to `[..., 1, N]`.
      bias: Broadcasts to `[N]`.
      activation: "relu", "gelu" (the tanh form), "silu", or an elementwise function of a float32 array.
      residual: Broadcasts to the output.
      out_dtype: By default that of the operands, or bfloat16 for float8. May be float32.
      fast_accumulation: Lets float8 products sum in the tensor cores' own precision, of about 14 bits.
      recipe: "float8_rows" or "float8_blocks" runs a 16-bit product and its gradients in float8.
      config: Overrides the choice of tiles, stages, clusters and splits.
      implementation: None runs the kernel where it can and XLA elsewhere, "kernel" raises where it cannot,
        and "xla" is the plain definition.
    """
    arguments.check_flags(
        transpose_a=transpose_a, transpose_b=transpose_b, fast_accumulation=fast_accumulation
    )
    arguments.check_config(config)
    a, b = arguments.factors("matmul", implementation, a=a, b=b)
    arguments.check_recipe(recipe, a=a, b=b)
    shapes = arguments.ProductShapes.of(a, b, ("a", "b"), transpose_a, transpose_b)
    transpose_a, transpose_b = bool(transpose_a) and a.ndim > 1, bool(transpose_b) and b.ndim > 1
    a, b = shapes.as_matrices(a, b)
    scale_a = arguments.broadcastable("scale_a", scale_a, (*shapes.batch, shapes.m, 1))
    scale_b = arguments.broadcastable("scale_b", scale_b, (*shapes.batch, 1, shapes.n))
    bias = arguments.broadcastable("bias", bias, (shapes.n,))
    residual = shapes.as_output_matrix(arguments.broadcastable("residual", residual, shapes.result))
    function = arguments.activation_function(activation)
    dtype = arguments.result_dtype(out_dtype, arguments.common_dtype(a, b))

    fused, obstacle = arguments.fused("activation", activation, function, shapes.as_batch, gated=False)
    obstacle = obstacle or _size_obstacle(shapes, config)
    obstacle = _factor_obstacle(("a", "b"), a, b, dtype, (transpose_a, transpose_b)) or obstacle
    if not _runs_on_kernel("matmul", implementation, obstacle):
        bare = all(x is None for x in (scale_a, scale_b, bias, function, residual)) and dtype == a.dtype
        if recipe:
            sums = _recipe_on_xla(a, b, shapes, recipe, transpose_a, transpose_b)
        else:
            sums = reference.product(a, b, transpose_a, transpose_b, fast_accumulation, rounded=bare)
        z = reference.preactivation(sums, scale_a, scale_b, bias)
        return shapes.as_result(reference.output([z], function, residual, dtype))
    operands = Operands(
        a,
        b,
        scale_a=None if scale_a is None else jnp.atleast_2d(scale_a)[..., 0],
        scale_b=None if scale_b is None else jnp.atleast_2d(scale_b)[..., 0, :],
        bias=bias,
        residual=residual,
    )
    options = Options(
        name="matmul_forward",
        out_dtype=jnp.dtype(dtype),
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        activation=fused,
        fast_accumulation=bool(fast_accumulation),
        recipe=recipe,
        config=config,
    )
    return _on_kernel("matmul", operands, options, shapes, implementation)


@compiled_when_eager()
def gated_matmul(
    x: ArrayLike | Quantized,
    w_gate: ArrayLike | Quantized,
    w_up: ArrayLike | Quantized,
    *,
    activation: Activation = "silu",
    bias_gate: ArrayLike | None = None,
    bias_up: ArrayLike | None = None,
    combine: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    transpose_w: bool = False,
    out_dtype: DTypeLike | None = None,
    recipe: Recipe = None,
    config: MatmulConfig | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`activation(x @ w_gate + bias_gate) * (x @ w_up + bias_up)` in one kernel, rounded once.

    Args:
      x: `[..., M, K]`.
      w_gate: `[..., K, N]`. The operands may be `Quantized`, as in `matmul`.
      w_up: Of the same shape.
      activation: As in `matmul`.
      bias_gate: Broadcasts to `[N]`.
      bias_up: Likewise.
      combine: An elementwise function of the float32 `(gate, up)` that replaces `activation(gate) * up`.
      transpose_w: The weights are `[..., N, K]`.
      out_dtype: As in `matmul`.
      recipe: Likewise.
      config: As in `matmul`. A tile has `tile_n` columns of each weight, so `tile_m` can be half as large.
      implementation: As in `matmul`.
    """
    arguments.check_config(config)
    arguments.check_flags(transpose_w=transpose_w)
    x, w_gate, w_up = arguments.factors("gated_matmul", implementation, x=x, w_gate=w_gate, w_up=w_up)
    arguments.check_recipe(recipe, x=x, w_gate=w_gate, w_up=w_up)
    transpose_w = bool(transpose_w) and w_gate.ndim > 1
    if w_gate.shape != w_up.shape:
        raise ValueError(f"w_gate and w_up must have the same shape; got {w_gate.shape} and {w_up.shape}")
    shapes = arguments.ProductShapes.of(x, w_gate, ("x", "w_gate"), transpose_b=transpose_w)
    (_, w_gate), (x, w_up) = shapes.as_matrices(x, w_gate), shapes.as_matrices(x, w_up)
    bias_gate = arguments.broadcastable("bias_gate", bias_gate, (shapes.n,))
    bias_up = arguments.broadcastable("bias_up", bias_up, (shapes.n,))
    dtype = arguments.result_dtype(out_dtype, arguments.common_dtype(x, w_gate, w_up))

    function, fused, obstacle = arguments.gated_activation(activation, combine, shapes.as_batch)
    obstacle = obstacle or _size_obstacle(shapes, config)
    obstacle = _factor_obstacle(("x", "w_gate"), x, w_gate, dtype, (False, transpose_w)) or obstacle
    obstacle = blocks.pair_obstacle(w_gate, w_up) or obstacle
    if not _runs_on_kernel("gated_matmul", implementation, obstacle):
        multiply: Callable[..., jax.Array] = reference.product
        if recipe:
            multiply = functools.partial(_recipe_on_xla, shapes=shapes, recipe=recipe)
        gate_and_up = [
            reference.preactivation(multiply(x, w, transpose_b=transpose_w), bias=bias)
            for w, bias in ((w_gate, bias_gate), (w_up, bias_up))
        ]
        return shapes.as_result(reference.output(gate_and_up, function, None, dtype))
    operands = Operands(x, w_gate, b2=w_up, bias=bias_gate, bias2=bias_up)
    options = Options(
        name="gated_matmul_forward",
        out_dtype=jnp.dtype(dtype),
        transpose_b=transpose_w,
        activation=fused,
        recipe=recipe,
        config=config,
    )
    return _on_kernel("gated_matmul", operands, options, shapes, implementation)


@compiled_when_eager("dimension_numbers", "precision")
def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    recipe: Recipe = None,
    config: MatmulConfig | None = None,
    implementation: Implementation = None,
    **kwargs: Any,
) -> jax.Array:
    """`lax.dot_general` on the kernel, for Flax's `dot_general=` argument.

    An operand is not copied if its batch axes lead, and its contracted axes follow them or come last. `recipe`,
    `config` and `implementation` are as in `matmul`; other keywords, such as `out_sharding`, are `lax.dot_general`'s.
    """
    arguments.check_config(config)
    lhs, rhs = arguments.number_array("lhs", lhs), arguments.number_array("rhs", rhs)
    lhs = arguments.refusing_float8_gradients("lhs", lhs)
    rhs = arguments.refusing_float8_gradients("rhs", rhs)
    arguments.check_recipe(recipe, lhs=lhs, rhs=rhs)

    def plain(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return lax.dot_general(lhs, rhs, dimension_numbers, precision, preferred_element_type, **kwargs)

    # This raises for whatever `lax.dot_general` refuses, and brings whatever it takes to one form.
    traced, result = jax.make_jaxpr(plain, return_shape=True)(lhs, rhs)
    (parameters,) = (equation.params for equation in traced.eqns if equation.primitive is lax.dot_general_p)
    dimension_numbers = parameters["dimension_numbers"]
    arguments.warn_of_conversion("dot_general", implementation, lhs=lhs, rhs=rhs)
    dtype = FLOAT32 if result.dtype in FLOAT8_DTYPES else result.dtype
    obstacle = _dtype_obstacle(lhs, dtype) or limits.obstacle(*_sizes(lhs, rhs, dimension_numbers), config)
    if lhs.dtype != rhs.dtype and not (lhs.dtype in FLOAT8_DTYPES and rhs.dtype in FLOAT8_DTYPES):
        obstacle = f"the operands are {lhs.dtype} and {rhs.dtype}, and the kernel needs one dtype"
    if arguments.is_dot_algorithm(precision):
        obstacle = f"precision names an algorithm, {precision}"
    if parameters.get("reduction_order") is not None:
        obstacle = "reduction_order is given, and the kernel has its own"
    on_kernel = _runs_on_kernel("dot_general", implementation, obstacle)
    if not on_kernel and not recipe:
        return plain(lhs, rhs)

    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
    pairs = sorted(zip(lhs_contracted, rhs_contracted, strict=True))
    a, transpose_a = _as_matrices(lhs, list(lhs_batch), [axis for axis, _ in pairs], keep_rows=not lhs_batch)
    b, contracted_first = _as_matrices(rhs, list(rhs_batch), [axis for _, axis in pairs], keep_rows=False)
    shapes = arguments.ProductShapes.of(a, b, ("lhs", "rhs"), transpose_a, not contracted_first)
    options = Options(
        name="matmul_forward",
        out_dtype=dtype,
        transpose_a=transpose_a,
        transpose_b=not contracted_first,
        recipe=recipe,
        config=config,
    )
    if on_kernel:
        out = _on_kernel("dot_general", Operands(a, b), options, shapes, implementation)
    else:
        out = _recipe_on_xla(a, b, shapes, recipe, options.transpose_a, options.transpose_b)
    return jnp.reshape(out.astype(result.dtype), result.shape, out_sharding=kwargs.get("out_sharding"))


def _runs_on_kernel(operation: str, implementation: Implementation, obstacle: str | None) -> bool:
    return choose(operation, implementation, [PALLAS.unless(lambda: obstacle), XLA]) == "kernel"


def _sizes(
    lhs: jax.Array, rhs: jax.Array, dimension_numbers: lax.DotDimensionNumbers
) -> tuple[tuple[int, ...], int, int, int]:
    """The batch, M, N and K of the matrices that `_as_matrices` makes."""
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
    rows = [size for axis, size in enumerate(lhs.shape) if axis not in (*lhs_batch, *lhs_contracted)]
    columns = [size for axis, size in enumerate(rhs.shape) if axis not in (*rhs_batch, *rhs_contracted)]
    batch, depth = ([lhs.shape[axis] for axis in axes] for axes in (lhs_batch, lhs_contracted))
    if not batch and sorted(lhs_contracted) != list(range(len(depth))):
        batch, rows = rows[:-1], rows[-1:]
    return tuple(batch), math.prod(rows), math.prod(columns), math.prod(depth)


def _as_matrices(
    x: jax.Array, batch: list[int], contracted: list[int], keep_rows: bool
) -> tuple[jax.Array, bool]:
    """`x` as `[*batch, free, contracted]`, or with the last two swapped (then True) if that saves a copy.

    With `keep_rows` the free axes stay apart, so that each keeps its sharding.
    """
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *contracted)]
    size = lambda axes: math.prod(x.shape[axis] for axis in axes)
    leading = [x.shape[axis] for axis in batch]
    if free and [*batch, *contracted, *free] == list(range(x.ndim)):
        return x.reshape(*leading, size(contracted), size(free)), True
    rows = [x.shape[axis] for axis in free] if keep_rows and free else [size(free)]
    return x.transpose(*batch, *free, *contracted).reshape(*leading, *rows, size(contracted)), False


def _factor_obstacle(
    names: tuple[str, str], a: jax.Array, b: jax.Array, out_dtype: np.dtype | None, flags: tuple[bool, bool]
) -> str | None:
    if not Operands(a, b).is_quantized:
        return _dtype_obstacle(a, out_dtype)
    return blocks.obstacle(names, a, b, flags) or _dtype_obstacle(a, out_dtype)


def _dtype_obstacle(operand: jax.Array, out_dtype: np.dtype | None) -> str | None:
    if operand.dtype not in (*HALF_DTYPES, *FLOAT8_DTYPES):
        return f"the operands are {operand.dtype}, and the kernel takes bfloat16, float16 and float8"
    if out_dtype not in (*HALF_DTYPES, FLOAT32):
        return f"the output is {out_dtype}, and the kernel writes bfloat16, float16 and float32"
    return None


def _size_obstacle(shapes: arguments.ProductShapes, config: MatmulConfig | None) -> str | None:
    return limits.obstacle(shapes.batch, shapes.m, shapes.n, shapes.k, config)


def _on_kernel(
    operation: str,
    x: Operands,
    options: Options,
    shapes: arguments.ProductShapes,
    implementation: Implementation,
) -> jax.Array:
    def term(value: jax.Array | None, *own_shape: int) -> jax.Array | None:
        if value is None:
            return None
        if value.dtype not in (*HALF_DTYPES, FLOAT32):
            value = value.astype(FLOAT32)
        leading = value.shape[: max(0, value.ndim - len(own_shape))]
        return jnp.broadcast_to(value, (*leading, *own_shape)) if own_shape else value

    x = x._replace(
        scale_a=term(x.scale_a),
        scale_b=term(x.scale_b),
        bias=term(x.bias, shapes.n),
        bias2=term(x.bias2, shapes.n),
        residual=term(x.residual, shapes.m, shapes.n),
    )
    is_float8 = x.a.dtype in FLOAT8_DTYPES  # Its tensor cores read both operands along K only.
    if options.transpose_a and (is_float8 or x.is_quantized):
        x, options = x._replace(a=transposed(x.a)), dataclasses.replace(options, transpose_a=False)
    if is_float8 and not options.transpose_b:
        x = x._replace(b=transposed(x.b), b2=None if x.b2 is None else transposed(x.b2))
        options = dataclasses.replace(options, transpose_b=True)
    operands = guard.guarded(with_two_batch_axes(x, shapes.batch), operation, implementation)
    return _product(operands, options).reshape(shapes.result)


def _recipe_on_xla(
    a: jax.Array,
    b: jax.Array,
    shapes: arguments.ProductShapes,
    recipe: Recipe,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> jax.Array:
    """The float32 sums."""
    options = Options(
        name="matmul_forward",
        out_dtype=FLOAT32,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        recipe=recipe,
        on_kernel=False,
    )
    operands = varying_alike(with_two_batch_axes(Operands(a, b), shapes.batch))
    return _product(operands, options).reshape(shapes.as_batch)


def _product(x: Operands, options: Options) -> jax.Array:
    if not options.recipe or options.transpose_a:
        return vjp.product(x, options)
    x, by_example = with_examples_as_rows(x)  # The weight's gradient is then one product over all tokens.
    return by_example(vjp.product(x, options))
