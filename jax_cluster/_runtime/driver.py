"""Reads the CUDA driver's version and a GPU's limits. It needs neither the extension nor a CUDA context."""

import ctypes
import enum
import functools


class Attribute(enum.IntEnum):
    """Values of `CUdevice_attribute` in cuda.h."""

    MAX_GRID_DIM_X = 5
    MAX_GRID_DIM_Y = 6
    MAX_GRID_DIM_Z = 7
    MULTIPROCESSOR_COUNT = 16
    MEMORY_CLOCK_RATE = 36
    GLOBAL_MEMORY_BUS_WIDTH = 37
    L2_CACHE_SIZE = 38
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
    CLUSTER_LAUNCH = 120


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *args: object) -> None:
    if status := getattr(_library(), function)(*args):
        raise OSError(f"{function} failed with CUDA driver error {status}")


def version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None if there is no driver to ask."""
    number = ctypes.c_int()
    try:
        _call("cuDriverGetVersion", ctypes.byref(number))
    except OSError:
        return None
    return divmod(number.value // 10, 100) if number.value else None


def attributes(ordinal: int) -> dict[Attribute, int]:
    """Every `Attribute` of one GPU. Raises `OSError` where there is no driver or no such GPU."""
    device, value = ctypes.c_int(), ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    values = {}
    for attribute in Attribute:
        _call("cuDeviceGetAttribute", ctypes.byref(value), int(attribute), device)
        values[attribute] = value.value
    return values
