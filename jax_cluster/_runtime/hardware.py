"""What a device can do: limits from the driver, features from the compute capability."""

import dataclasses
import functools

import jax

from jax_cluster._runtime import driver
from jax_cluster._runtime.driver import Attribute

_PORTABLE_CLUSTER_SIZE = 8
_HOPPER = (9, 0)
_FIRST_CAPABILITY_WITH = {
    "bfloat16": (8, 0),
    "cp_async": (8, 0),
    "float8": (8, 9),
    "tma": (9, 0),
    "im2col": (9, 0),
    "clusters": (9, 0),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """A device's limits and features. Anything but an NVIDIA GPU has no capability, and limits of 0."""

    name: str
    compute_capability: tuple[int, int] | None = None
    sm_count: int = 0
    shared_memory_per_block: int = 0
    shared_memory_per_sm: int = 0
    l2_bytes: int = 0
    memory_bandwidth: int = 0  # At its peak, in bytes a second.
    max_cluster_size: int = 0  # Without the non-portable opt-in, which Pallas does not make.
    max_grid: tuple[int, int, int] = (0, 0, 0)

    @property
    def features(self) -> frozenset[str]:
        """Those of bfloat16, cp_async, float8, tma, im2col, clusters and wgmma that the device has."""
        capability = self.compute_capability or (0, 0)
        features = {name for name, first in _FIRST_CAPABILITY_WITH.items() if capability >= first}
        if capability == _HOPPER:  # Later chips have other tensor-core instructions instead.
            features.add("wgmma")
        return frozenset(features)


H100 = DeviceInfo(
    name="NVIDIA H100 80GB HBM3",
    compute_capability=_HOPPER,
    sm_count=132,
    shared_memory_per_block=227 * 1024,
    shared_memory_per_sm=228 * 1024,
    l2_bytes=50 << 20,
    memory_bandwidth=3_352_320_000_000,
    max_cluster_size=_PORTABLE_CLUSTER_SIZE,
    max_grid=(2**31 - 1, 65535, 65535),
)


def device_info(device: jax.Device | str | None = None) -> DeviceInfo:
    """Describes a `jax.Device`, by default the one on which JAX places new arrays."""
    if device is None:
        device = jax.config.jax_default_device  # None, a platform's name or a device.
        if not isinstance(device, jax.Device):
            device = jax.local_devices(backend=device)[0]
    if not isinstance(device, jax.Device):
        raise TypeError(f"device must be a jax.Device, such as jax.devices()[0], or None; got {device!r}")
    return _describe(device)


def target_device() -> DeviceInfo:
    """The device that kernels are shaped for: the default one if it is a Hopper, otherwise an H100."""
    info = device_info()
    return info if "wgmma" in info.features else H100


@functools.cache
def _describe(device: jax.Device) -> DeviceInfo:
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return DeviceInfo(name=device.device_kind)
    if device.process_index != device.client.process_index():
        raise ValueError(f"{device} belongs to another process; pass one of jax.local_devices()")
    value = driver.attributes(device.local_hardware_id)
    return DeviceInfo(
        name=device.device_kind,
        compute_capability=(
            value[Attribute.COMPUTE_CAPABILITY_MAJOR],
            value[Attribute.COMPUTE_CAPABILITY_MINOR],
        ),
        sm_count=value[Attribute.MULTIPROCESSOR_COUNT],
        shared_memory_per_block=value[Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN],
        shared_memory_per_sm=value[Attribute.MAX_SHARED_MEMORY_PER_MULTIPROCESSOR],
        l2_bytes=value[Attribute.L2_CACHE_SIZE],
        # From kHz and bits, with two transfers in a cycle.
        memory_bandwidth=250 * value[Attribute.MEMORY_CLOCK_RATE] * value[Attribute.GLOBAL_MEMORY_BUS_WIDTH],
        max_cluster_size=_PORTABLE_CLUSTER_SIZE if value[Attribute.CLUSTER_LAUNCH] else 1,
        max_grid=(
            value[Attribute.MAX_GRID_DIM_X],
            value[Attribute.MAX_GRID_DIM_Y],
            value[Attribute.MAX_GRID_DIM_Z],
        ),
    )
