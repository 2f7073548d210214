"""`im2col`: the patches of an image."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_cluster._ops.im2col import vjp
from jax_cluster._ops.im2col.arguments import Padding, Sizes, checked_axes
from jax_cluster._ops.im2col.kernel import call
from jax_cluster._ops.im2col.operands import patches_shape
from jax_cluster._runtime.arguments import as_array
from jax_cluster._runtime.dispatch import CUDA, XLA, Implementation, choose
from jax_cluster._runtime.eager import compiled_when_eager
from jax_cluster._runtime.guard import guarded


@compiled_when_eager("window", "strides", "padding", "dilation")
def im2col(
    x: ArrayLike,
    window: Sizes,
    *,
    strides: Sizes = 1,
    padding: Padding = "VALID",
    dilation: Sizes = 1,
    implementation: Implementation = None,
) -> jax.Array:
    """The patches that a convolution's window covers: `[B, *space, C]` to `[B, *positions, *window, C]`.

    On each spatial axis, tap t at position p is `x[p * stride + t * dilation - before]`, or 0 outside `x`.

    Args:
        x: The input, with 1 to 3 spatial axes.
        window: The number of taps: one int for all spatial axes, or one for each. So are `strides` and `dilation`.
        padding: "VALID", "SAME" or "SAME_LOWER" as in `jax.lax`; an int for every side; or for each spatial axis
            an int or a `(before, after)` pair. Negative padding crops.
        implementation: None for the kernel where it can run and XLA elsewhere, "kernel" or "xla".
    """
    images = as_array("x", x, jnp.generic, "an array")
    axes = checked_axes(images.shape, window, strides, padding, dilation)
    is_empty = not images.size or not math.prod(patches_shape(images.shape, axes))
    kernel = CUDA.unless(lambda: None if is_empty else call.obstacle(images, axes))
    on_kernel = choose("im2col", implementation, [kernel, XLA]) == "kernel"
    if (sharding := jax.typeof(images).sharding).mesh.explicit_axes:  # A window needs its neighbours at hand.
        images = jax.reshard(images, sharding.update(spec=jax.P(*sharding.spec[:1])))
    if on_kernel and not is_empty:
        return vjp.patches(guarded(images, "im2col", implementation), axes, True)
    return vjp.patches(images, axes, False)
