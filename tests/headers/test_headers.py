"""The public CUDA headers: compiled anywhere, and their test programs in ffi/tests run on a GPU."""

import pathlib
import re
import subprocess

import pytest

import jax_cluster
from tests.support.compiled import cuda_tool

FFI = pathlib.Path(__file__).parents[2] / "ffi"
HEADERS = sorted(pathlib.Path(jax_cluster.include_dir(), "jax_cluster").iterdir())
PROGRAMS = sorted((FFI / "tests/gpu").glob("*.cu"))
STRICT = ["-std=c++17", "-Werror=all-warnings", f"-I{jax_cluster.include_dir()}"]
HOPPER = "-gencode=arch=compute_90a,code=sm_90a"


def nvcc(*arguments):
    tool = pathlib.Path(cuda_tool("nvcc"))
    subprocess.run([tool, *STRICT, f"-L{tool.parents[1] / 'lib'}", *arguments], check=True)


def build(source, folder, *flags):
    nvcc(HOPPER, "-Xcompiler=-Wall,-Wextra,-Werror", f"-I{FFI}", *flags, source, "-o", folder / source.stem)
    return folder / source.stem


def run(program):
    result = subprocess.run([program], capture_output=True, text=True, timeout=30)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("header", HEADERS, ids=lambda path: path.name)
def test_a_header_compiles_alone(header, tmp_path):
    """A .cuh is for the device, and a .h needs only a host compiler."""
    source = tmp_path / ("user.cu" if header.suffix == ".cuh" else "user.cc")
    source.write_text(f"#include <jax_cluster/{header.name}>\n")
    nvcc(HOPPER, "-ptx" if header.suffix == ".cuh" else "-c", source, "-o", tmp_path / "user.out")


def test_tensor_map_rules_and_the_schedule_on_the_host(tmp_path):
    traps = "-Xcompiler=-fsanitize=undefined,-fsanitize-undefined-trap-on-error"
    run(build(FFI / "tests/headers_test.cc", tmp_path, traps))


@pytest.fixture(scope="module", params=PROGRAMS, ids=lambda path: path.stem)
def program(request, tmp_path_factory):
    return build(request.param, tmp_path_factory.mktemp("program"))


def test_a_program_builds_and_needs_no_driver_library(program):
    assert "libcuda.so" not in subprocess.check_output(["ldd", program], text=True)


@pytest.mark.gpu
def test_a_program_moves_the_right_data(program):
    source = (FFI / "tests/gpu" / program.name).with_suffix(".cu").read_text()
    assert len(run(program).splitlines()) == len(re.findall(r"\bRUN\(", source))
