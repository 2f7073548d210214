"""Compiles for an H100 on a machine with no GPU, and reads what the assembler made of each kernel."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
import math
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

from jax_cluster._runtime import jax_internals

_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def cuda_tool(name):
    """The path of a CUDA program, from NVIDIA's wheels or the PATH. Skips the test if there is none."""
    wheels = importlib.util.find_spec("nvidia")
    folders = [f"{root}/cu13/bin" for root in wheels.submodule_search_locations] if wheels else []
    return shutil.which(name, path=os.pathsep.join([*folders, os.environ["PATH"]])) or pytest.skip(
        f"needs {name}"
    )


@functools.cache
def h100_devices(count=1):
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs jax-cuda13-plugin")
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(cuda_tool("ptxas")), os.environ["PATH"]])
    return topologies.get_topology_desc(platform="cuda", target_config=_H100, topology=f"1x1x{count}").devices


def lower_for_h100(fn, *args, **jit_options):
    """`args` are arrays or `jax.ShapeDtypeStruct`s."""
    sharding = jax.sharding.make_single_device_sharding(h100_devices()[0])
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return jax.jit(fn, **jit_options).lower(*args)


def compile_for_h100(fn, *args, **jit_options):
    return lower_for_h100(fn, *args, **jit_options).compile()


@dataclasses.dataclass(frozen=True)
class Step:
    sass: str

    @property
    def groups_started(self):
        return len(re.findall(r"GMMA.*gsb0", self.sass))

    @property
    def groups_running_at_release(self):
        """At most, at its last arrival on a barrier. A slot released too early is rarely refilled in time to show."""
        tail = self.sass[self.sass.rindex("GMMA") : self.sass.rindex("SYNCS.ARRIVE")]
        return min((int(n, 16) for n in re.findall(r"DEPBAR\.LE gsb0, 0x(\w+)", tail)), default=math.inf)


@dataclasses.dataclass(frozen=True)
class KernelReport:
    name: str
    registers: int
    spilled_bytes: int
    serialized: bool  # ptxas could not keep the wgmmas asynchronous.
    log: str = dataclasses.field(repr=False)
    ptx: str = dataclasses.field(repr=False)
    sass: str = dataclasses.field(repr=False)

    def steps(self):
        """The innermost loops that have wgmmas."""
        loops = re.findall(r"(?s)(?=(\.L_x_\d+):(.*?)BRA (?:\w+, )?`\(\1\))", self.sass)
        # A wait's slow path may lie past the kernel's exit, and jump back too.
        bodies = {body for _, body in loops if "GMMA" in body and "EXIT" not in body}
        return [Step(body) for body in bodies if not any(other in body for other in bodies - {body})]


def kernel_reports(fn, *args):
    """A report on each Pallas kernel in `fn`. XLA compiles a kernel once a process, so ask once for each."""
    return compiled_with_reports(fn, *args)[1]


def compiled_with_reports(fn, *args, **jit_options):
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        with mock.patch.object(jax_internals, "forget_origin"):  # So that XLA has not seen these kernels.
            lowered = lower_for_h100(fn, *args, **jit_options)
        with _ptx_dumped_to(folder / "dump"):
            program = lowered.compile()
        sources = re.split(r"(?m)^(?=\.version )", (folder / "dump").read_text())[1:]
        assert sources, "no Pallas kernel was compiled"
        return program, [_assemble(ptx, folder) for ptx in sources]


@contextlib.contextmanager
def _ptx_dumped_to(path):
    """Mosaic prints PTX from C++, to the process's standard output."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.environ["MOSAIC_GPU_DUMP_PTX"] = "1"
    with open(path, "w") as file:
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(saved, 1)
            os.close(saved)
            del os.environ["MOSAIC_GPU_DUMP_PTX"]


def _assemble(ptx, folder):
    source, cubin = folder / "kernel.ptx", folder / "kernel.cubin"
    source.write_text(ptx)
    command = [cuda_tool("ptxas"), "-v", "-arch=sm_90a", source, "-o", cubin]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return KernelReport(
        name=re.search(r"\.entry (\w+)", ptx)[1],
        registers=int(re.search(r"Used (\d+) reg", log)[1]),
        spilled_bytes=int(re.search(r"(\d+) bytes spill stores", log)[1]),
        serialized="serialized" in log,
        log=log,
        ptx=ptx,
        sass=subprocess.check_output([cuda_tool("nvdisasm"), "-c", cubin], text=True),
    )


def assert_pipelined(name, report):
    assert "HGMMA" in report.sass and "UTMALDG" in report.sass, name
    assert not report.serialized and "C7517" not in report.log, report.log  # C7517: ptxas added a wait.
    assert {step.groups_running_at_release for step in report.steps()} == {0}, name
