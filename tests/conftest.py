import gc
import os
import shutil

# Before JAX starts. Several test processes may share one GPU, and the interpreter needs a thread per warpgroup.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("PJRT_NPROC", "16")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Workers inherit this. They fill the cores already, and threads of NumPy's own would only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["JAX_CLUSTER_AUTOTUNE_CACHE"] = "off"  # The user's winners must not change what is tested.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # The programs are tiny, so compiling them is most of the time. This does not reach the kernels' compilers.
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    )

import pytest

import jax_cluster
from jax_cluster._runtime import eager

gc.set_threshold(200_000, 50, 100)  # Tracing makes so many objects that collecting them took 7% of the time.


def pytest_runtest_setup(item):
    eager._compiled.cache_clear()  # Tests stand in for other machines, on which a call takes another back end.
    if item.get_closest_marker("gpu") and "wgmma" not in jax_cluster.device_info().features:
        pytest.skip("needs a Hopper GPU")
