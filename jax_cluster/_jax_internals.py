"""Every use of JAX's private modules."""

from typing import Any

from jax._src import config, effects


def interpreting_kernels() -> bool:
    """Whether `plgpu.force_gpu_interpret_mode` is on."""
    return config.pallas_tpu_interpret_mode_context_manager.value is not None


def ordered_effects(jaxpr: Any) -> frozenset[Any]:
    """The effects that need a token, such as the interpreter's callbacks."""
    return frozenset(effects.ordered_effects.filter_in(jaxpr.effects))
