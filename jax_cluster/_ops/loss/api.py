"""`linear_cross_entropy`."""

import functools
import math
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_cluster._ops.loss import arguments, reference, vjp
from jax_cluster._ops.loss.arguments import Reduction
from jax_cluster._ops.loss.operands import Options, Parameters, Tokens
from jax_cluster._ops.matmul.arguments import check_flags
from jax_cluster._ops.matmul.reference import accumulator_dtype
from jax_cluster._runtime.arguments import Integers, check_shape, floats, saturated_int32, soft_cap
from jax_cluster._runtime.dispatch import PALLAS, XLA, Implementation, choose
from jax_cluster._runtime.eager import compiled_when_eager
from jax_cluster._runtime.guard import guarded
from jax_cluster._runtime.launch import has_explicit_axes
from jax_cluster._runtime.promotion import standard_promotion
from jax_cluster._runtime.transforms.sharding import sharded_like, sharded_like_rows, varying_alike


class _Keywords(TypedDict, total=False):
    transpose_w: bool
    bias: ArrayLike | None
    weights: ArrayLike | None
    label_smoothing: float
    z_loss: float
    logits_soft_cap: float | None
    reduction: Reduction
    implementation: Implementation


@overload
def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: Integers,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: Integers,
    *,
    return_residual: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def linear_cross_entropy(
    x: ArrayLike, w: ArrayLike, labels: Integers, *, return_residual: bool, **options: Unpack[_Keywords]
) -> Any: ...
@compiled_when_eager("label_smoothing", "z_loss", "logits_soft_cap")
def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: Integers,
    *,
    transpose_w: bool = False,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logits_soft_cap: float | None = None,
    reduction: Reduction = "mean",
    return_residual: bool = False,
    implementation: Implementation = None,
) -> Any:
    """The softmax cross-entropy of `x @ w + bias`, in float32. The logits of all tokens never exist at once.

    A token's loss is `lse - (1 - s) * logit[label] - s * mean(logits) + z_loss * lse**2`, times its weight.

    Args:
      x: `[..., D]`.
      w: `[D, V]`. The kernels take both in bfloat16 or both in float16.
      labels: `[...]` integers. A token with a negative label counts for nothing, whatever its row of `x` holds.
        A label of V or more gives NaN.
      transpose_w: `w` is an embedding, `[V, D]`.
      bias: `[V]`.
      weights: `[...]`, numbers or booleans.
      label_smoothing: The s above, from 0 to 1.
      z_loss: The factor above.
      logits_soft_cap: Logits become `cap * tanh(logits / cap)`, after the bias.
      reduction: "none", "sum", or "mean", which divides by the counted tokens' weights and is 0 if they are.
      return_residual: Also return each token's log-sum-exp, which is differentiable.
      implementation: As in `matmul`.

    Returns:
      A scalar, or `[...]` with `reduction="none"`. With `return_residual`, that and the residual `[...]`.
    """
    check_flags(transpose_w=transpose_w, return_residual=return_residual)
    arguments.check_reduction(reduction)
    x, w, bias = arguments.parameters(x, w, bias, bool(transpose_w), implementation)
    options = Options(
        vocabulary=w.shape[0 if transpose_w else 1],
        transpose_w=bool(transpose_w),
        label_smoothing=arguments.coefficient("label_smoothing", label_smoothing, most=1),
        z_loss=arguments.coefficient("z_loss", z_loss),
        soft_cap=soft_cap(logits_soft_cap),
    )
    shape, obstacle = x.shape[:-1], lambda: arguments.obstacle(x, options.vocabulary)
    labels = sharded_like_rows(check_shape("labels", saturated_int32("labels", labels), shape), x)
    weights = _weights(weights, labels, accumulator_dtype(x.dtype), reduction, options.vocabulary)
    backend = choose("linear_cross_entropy", implementation, [PALLAS.unless(obstacle), XLA])

    outer = shape[:1] if len(shape) > 1 else ()
    two_axes = math.prod(outer), math.prod(shape[len(outer) :])
    parameters = Parameters(x.reshape(*two_axes, x.shape[-1]), w, bias)
    if backend == "xla" or not x.size:
        tokens = _on_xla(parameters, labels.reshape(two_axes), options)
    else:
        parameters = parameters._replace(bias=None if bias is None else floats("bias", bias))
        operands = guarded(parameters, "linear_cross_entropy", implementation), labels.reshape(two_axes)
        *operands, flat_weights = varying_alike(
            jax.tree.map(lambda y: y[None], (*operands, weights.reshape(two_axes)))
        )
        if reduction != "none" and not return_residual:
            return vjp.total(
                *operands, guarded(flat_weights, "linear_cross_entropy", implementation), options
            )
        tokens = vjp.per_token(*operands, options)
    loss, lse = (y.reshape(shape) for y in tokens)
    loss = loss * weights if reduction == "none" else (loss * weights).sum()
    return (loss, lse) if return_residual else loss


@standard_promotion()
def _weights(
    given: ArrayLike | None, labels: jax.Array, dtype: jnp.dtype, reduction: Reduction, vocabulary: int
) -> jax.Array:
    """What each token's loss is multiplied by."""
    weights = jnp.ones_like(labels, dtype)
    if given is not None:
        given = check_shape("weights", arguments.real_weights(given), labels.shape)
        weights = sharded_like(given.astype(dtype), labels)
    weights = jnp.where(labels >= 0, weights, 0)
    if reduction == "mean":
        divisor = weights.sum()
        weights = jnp.where(divisor == 0, 0, weights / jnp.where(divisor == 0, 1, divisor))
    return weights * jnp.where(labels < jnp.asarray(vocabulary), 1, jnp.nan).astype(dtype)


def _on_xla(parameters: Parameters, labels: jax.Array, options: Options) -> Tokens:
    """JAX's rules for an Explicit mesh refuse much of the definition, so XLA divides it there too."""
    definition = functools.partial(reference.definition, options=options)
    if has_explicit_axes((parameters, labels)):
        sharding = jax.typeof(labels).sharding
        definition = jax.sharding.auto_axes(
            definition, axes=sharding.mesh.explicit_axes, out_sharding=sharding
        )
    return definition(parameters, labels)
