"""Builds normalize.cu with the nvcc on the PATH and, unless given --build-only, runs it on a Hopper GPU."""

import ctypes
import pathlib
import shutil
import subprocess
import sys

import jax
import numpy as np

import jax_cluster

SOURCE = pathlib.Path(__file__).resolve().with_suffix(".cu")
LIBRARY = SOURCE.with_name("libnormalize.so")


def build() -> None:
    nvcc = pathlib.Path(shutil.which("nvcc") or sys.exit("nvcc is not on the PATH"))
    flags = ["-std=c++17", "-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC"]
    flags += [f"-I{jax_cluster.include_dir()}", f"-isystem={jax.ffi.include_dir()}"]
    flags += [f"-L{nvcc.parents[1] / 'lib'}"]  # Where NVIDIA's wheels keep the CUDA runtime.
    subprocess.run([nvcc, *flags, SOURCE, "-o", LIBRARY], check=True)


def register() -> None:
    handler = ctypes.CDLL(str(LIBRARY)).NormalizeHandler
    jax.ffi.register_ffi_target("normalize", jax.ffi.pycapsule(handler), platform="CUDA")


@jax.jit
def normalize(x: jax.Array) -> jax.Array:
    return jax.ffi.ffi_call("normalize", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


if __name__ == "__main__":
    build()
    register()
    if "--build-only" not in sys.argv:
        if "wgmma" not in (device := jax_cluster.device_info()).features:
            sys.exit(f"built {LIBRARY.name}; running it needs a Hopper GPU, and the device is {device.name}")
        for shape in (300, 65536), (7, 4128), (1, 32):
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            np.testing.assert_allclose(normalize(x), x / np.linalg.norm(x, axis=1, keepdims=True), rtol=1e-5)
            print(f"{shape} agrees with NumPy")
