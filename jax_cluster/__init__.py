"""Matmul, flash attention and paged decode for JAX on Hopper GPUs."""

from jax_cluster._dispatch import FallbackWarning
from jax_cluster._hardware import DeviceInfo, device_info

__all__ = ["DeviceInfo", "FallbackWarning", "device_info"]
