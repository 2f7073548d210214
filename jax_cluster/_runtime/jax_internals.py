"""Every use of JAX's private modules. Where one has changed, the import and the calls on XLA still work."""

import contextlib
import functools
import inspect
import pkgutil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir

from jax_cluster._runtime.types import Mesh

_missing: list[str] = []


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        _missing.append(name.replace(":", "."))
        return None


_interpret_mode = _find("jax._src.config:pallas_tpu_interpret_mode_context_manager")
_get_axis_env = _find("jax._src.core:get_axis_env")
_primitives_that_need_devices = _find("jax._src.dispatch:prim_requires_devices_during_lowering")
_ordered_effects = _find("jax._src.effects:ordered_effects")
_ShardingContext = _find("jax._src.sharding_impls:ShardingContext")


def obstacle() -> str | None:
    """Why no kernel can be launched on this JAX, if none can."""
    return f"this JAX lacks {', '.join(_missing)}" if _missing else None


def interpreting_kernels() -> bool:
    """Whether `plgpu.force_gpu_interpret_mode` is on."""
    return _interpret_mode is not None and _interpret_mode.value is not None


def ordered_effects(jaxpr: core.ClosedJaxpr) -> frozenset[core.Effect]:
    """The effects that need a token, such as the interpreter's callbacks."""
    return frozenset(_ordered_effects.filter_in(jaxpr.effects) if _ordered_effects else ())


def require_devices_when_lowering(primitive: core.Primitive) -> None:
    """Lets the primitive's lowering use `custom_partitioning`."""
    if _primitives_that_need_devices is not None:
        _primitives_that_need_devices.add(primitive)


def lowering_for_auto_mesh(lowering_context: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will divide the program that is being lowered over a mesh of several devices."""
    axes = lowering_context.module_context.axis_context
    return isinstance(axes, _ShardingContext or ()) and axes.num_devices > 1 and bool(axes.abstract_mesh)


def lowering_for_export(lowering_context: mlir.LoweringRuleContext) -> bool:
    return lowering_context.module_context.lowering_parameters.for_export


def explicit_axes(mesh: Mesh) -> set[str]:
    """The mesh's Explicit axes, but for those that an enclosing `vmap` maps over and so hides."""
    axes = set(mesh.explicit_axes)
    return axes - _get_axis_env().explicit_mesh_axis_names if axes and _get_axis_env else axes


def is_gaussian(equation: Any) -> bool:
    """Whether it calls the `exp(-x²)` with which JAX 0.12 differentiates erf, and not a user's namesake."""
    if equation.primitive.name != "custom_jvp_call":
        return False
    about = equation.params["call_jaxpr"].jaxpr.debug_info
    return about.func_name == "exp_neg_sq" and "jax/_src/" in about.func_src_info


def newest_ptx() -> tuple[int, int] | None:
    """The newest PTX that Mosaic GPU's assembler takes, or None if it cannot be asked.

    Only Mosaic knows which that is. A ptxas on the PATH, for one, goes before that of a wheel.
    """
    try:
        return divmod(
            pkgutil.resolve_name("jax._src.lib.mosaic_gpu:_mosaic_gpu_ext")._get_ptxas_isa_version(), 10
        )
    except Exception:
        return None


@functools.cache
def speed_up_mosaic() -> None:
    """Wraps two of Mosaic GPU's functions, if it still has them. No kernel computes anything else for it."""
    with contextlib.suppress(ImportError, AttributeError):
        # Mosaic asks in each conversion from a boolean, and so for each branch. Each answer starts a process.
        extension = pkgutil.resolve_name("jax._src.lib.mosaic_gpu:_mosaic_gpu_ext")
        extension._get_ptxas_isa_version = functools.cache(extension._get_ptxas_isa_version)
    with contextlib.suppress(ImportError, AttributeError):
        mosaic = pkgutil.resolve_name("jax.experimental.mosaic.gpu.core")
        emit = mosaic._mosaic_gpu_lowering_rule

        def emit_alike(*args: Any, module: Any, **parameters: Any) -> Any:
            if "jax_cluster_" in str(module.operation.attributes["sym_name"]):
                forget_origin(module)
            return emit(*args, module=module, **parameters)

        mosaic._mosaic_gpu_lowering_rule = emit_alike


def forget_origin(module: Any) -> None:
    """A kernel's bytes are its key in XLA's cache of kernels, and a part of the key in JAX's persistent cache.

    Mosaic numbers each kernel that the process lowers, and records the lines that first traced its parts.
    """
    from jaxlib.mlir import passmanager

    if (numbered := "mosaic_gpu.dump_basename") in module.operation.attributes:
        del module.operation.attributes[numbered]
    passmanager.PassManager.parse("builtin.module(strip-debuginfo)", module.context).run(module.operation)


class CudnnAttention(NamedTuple):
    """`jax.nn` rounds cuDNN's log-sum-exp to 16 bits, and has no way to run the backward pass by itself."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None
    lengths: tuple[jax.Array, jax.Array] | None
    scale: float
    causal: bool
    window: int | None


_CUDNN = "jax._src.cudnn.fused_attention_stablehlo"


def cudnn_version() -> tuple[int, int, int] | None:
    """None if there is no cuDNN."""
    try:
        number = pkgutil.resolve_name(f"{_CUDNN}:check_cudnn_version")()
    except (ImportError, AttributeError, RuntimeError, SystemError):  # The last from the second try on.
        return None
    return number // 10000, number // 100 % 100, number % 100


def cudnn_forward(call: CudnnAttention) -> list[jax.Array]:
    """The output, and the log-sum-exp [B, N, T]."""
    return _run_cudnn("_dot_product_attention_fwd_impl", call, wants_bias=False, is_training=True)


def cudnn_backward(
    call: CudnnAttention, output: jax.Array, residual: jax.Array, d_output: jax.Array, wants_bias: bool
) -> list[jax.Array]:
    """The gradients of query, key, value and, if wanted, the bias."""
    results = {"fwd_output": output, "activation": residual, "grad_output": d_output}
    return _run_cudnn("_dot_product_attention_bwd_impl", call, wants_bias, **results)


def _run_cudnn(
    name: str, call: CudnnAttention, wants_bias: bool, **more: jax.Array | bool
) -> list[jax.Array]:
    cudnn, unused = pkgutil.resolve_name(_CUDNN), jnp.zeros(0, call.query.dtype)
    function = getattr(cudnn, name)
    query_lengths, key_lengths = call.lengths or (unused, unused)
    masks = ["PADDING"] * bool(call.lengths) + ["CAUSAL"] * call.causal
    since_0_12 = {"score_mod": None, "score_mod_args": ()}
    return function(
        call.query,
        call.key,
        call.value,
        bias=unused if call.bias is None else call.bias,
        q_seqlen=query_lengths,
        kv_seqlen=key_lengths,
        **dict.fromkeys(["q_offsets", "kv_offsets", "page_table_k", "page_table_v"], unused),
        scale=call.scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(call.bias is not None, wants_bias),
        mask_type=cudnn.MaskType["_".join(masks) or "NO_MASK"],
        layout=cudnn.AttentionLayout.BTNH.value,
        sliding_window_length=call.window,
        **since_0_12 if "score_mod" in inspect.signature(function).parameters else {},
        **more,
    )
