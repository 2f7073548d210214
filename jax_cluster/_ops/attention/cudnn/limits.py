"""Which calls cuDNN takes. It refuses the others only when XLA compiles them, which is too late to fall back.

The rules are those of JAX's `check_is_flash_attention`, and of cudnn-frontend's `sdpa_support_surface.h` and
`scaled_dot_product_flash_attention.h`.
"""

import jax.numpy as jnp

from jax_cluster._ops.attention.cudnn import call
from jax_cluster._ops.attention.operands import Operands, Options, per_logit_options
from jax_cluster._ops.attention.score_steps import optional_steps
from jax_cluster._runtime import hardware, jax_internals
from jax_cluster._runtime.arguments import symbolic_obstacle

_MAX_GRID = 65535  # Examples and heads each have an axis of cuDNN's grid.


def obstacle(x: Operands, options: Options) -> str | None:
    """Why cuDNN cannot take this call, if it cannot."""
    if cause := symbolic_obstacle(x):
        return cause
    if x.query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"cuDNN takes bfloat16 and float16, not {x.query.dtype}"
    lacking = {
        **dict.fromkeys(optional_steps(options), True),
        **dict.fromkeys(per_logit_options(x, options), True),
        "a traced scale": options.scale is None,
        "deterministic_gradients": options.deterministic,
    }
    if names := [name for name, used in lacking.items() if used]:
        return f"cuDNN lacks {' and '.join(names)}"

    (capability, version), H, value_dim = _machine(), x.query.shape[3], x.value.shape[3]
    widest = 256 if capability >= (9, 0) else 128
    if H % 8 or value_dim % 8 or max(H, value_dim) > widest:
        return f"cuDNN takes head dimensions that are multiples of 8 up to {widest}, not {H} and {value_dim}"
    if value_dim != H and (capability < (9, 0) or version < (9, 10)):
        return (
            "cuDNN needs version 9.10 and a Hopper or later GPU for values with a head dimension of their own"
        )
    if version < (9, 10, 2) and call.band_of(x, options).window and call.needs_bias(x, options):
        return "cuDNN needs version 9.10.2 for a window together with a bias or a mask"
    if exceeds_grid(x):
        return f"cuDNN takes at most {_MAX_GRID} examples and as many heads"
    return None


def backward_obstacle(x: Operands) -> str | None:
    """The backward pass takes fewer head dimensions than the forward pass."""
    (capability, version), (H, value_dim) = _machine(), (x.query.shape[3], x.value.shape[3])
    if max(H, value_dim) <= 128:
        takes = True
    elif (H, value_dim) == (192, 128):
        takes = capability[0] == 9 or (capability[0] == 10 and version >= (9, 11))
    elif capability[0] == 9:
        takes = not ((9, 11) <= version < (9, 13) and H <= 192 and 64 < value_dim <= 128)
    else:
        takes = capability[0] == 10 and version >= (9, 23) and H == value_dim == 256 and x.bias is None
    return None if takes else f"this cuDNN has no backward pass for head dimensions {H} and {value_dim} here"


def takes_any_logits() -> bool:
    """Whether the forward kernel is known to round a scaled logit before it subtracts the row's maximum.

    Of those published with 9.19, in cudnn-frontend's `generated/sdpa`, Hopper's does. Blackwell's fuses the two, and
    the maximum's rounding error can then overflow the exponential. The other GPUs' are not published.
    """
    capability, version = _machine()
    return capability == (9, 0) and version >= (9, 19)


def exceeds_grid(x: Operands) -> bool:
    return max(x.query.shape[0], x.query.shape[2]) > _MAX_GRID


def _machine() -> tuple[tuple[int, int], tuple[int, ...]]:
    """The compute capability and cuDNN's version. With no GPU, a call may yet be compiled for a Hopper."""
    return hardware.device_info().compute_capability or (9, 0), jax_internals.cudnn_version() or ()
