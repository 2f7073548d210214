"""`include_dir`, and the CUDA tutorial built outside the repository."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

import jax_cluster
from jax_cluster._runtime import extension
from tests.support.compiled import cuda_tool

ROOT = pathlib.Path(__file__).parents[2]
TUTORIAL = ROOT / "examples/tutorials/cuda"


@pytest.mark.parametrize("headers", ["jax_cluster/include", "ffi/include"], ids=["wheel", "checkout"])
def test_include_dir_follows_the_installation(headers, tmp_path, monkeypatch):
    monkeypatch.setattr(extension, "__file__", str(tmp_path / "jax_cluster/_runtime/extension.py"))
    with pytest.raises(FileNotFoundError, match="install the package again"):
        jax_cluster.include_dir()
    shutil.copytree(ROOT / "ffi/include", tmp_path / headers)
    assert jax_cluster.include_dir() == str(tmp_path / headers)


def run_tutorial(folder, *arguments):
    for name in "normalize.cu", "normalize.py":
        shutil.copy(TUTORIAL / name, folder)
    environment = os.environ | {
        "PATH": os.pathsep.join([os.path.dirname(cuda_tool("nvcc")), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(pathlib.Path(jax_cluster.__file__).parents[1]), *sys.path]),
    }
    command = [sys.executable, "normalize.py", *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_tutorial_builds_and_loads(tmp_path):
    run_tutorial(tmp_path, "--build-only")
    assert (tmp_path / "libnormalize.so").is_file()


@pytest.mark.slow
def test_the_tutorial_says_that_it_needs_a_hopper(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(AssertionError, match="running it needs a Hopper GPU, and the device is cpu"):
        run_tutorial(tmp_path)


@pytest.mark.gpu
def test_the_tutorial_runs(tmp_path):
    assert run_tutorial(tmp_path).count("agrees with NumPy") == 3


def test_the_page_quotes_the_tutorial():
    page = (ROOT / "docs/writing-a-cuda-kernel.md").read_text()
    lines = lambda text: "\n".join(line.strip() for line in text.splitlines())
    quotes = re.findall(r"```(cuda|python)\n(.*?)```", page, re.DOTALL)
    assert quotes
    for language, quote in quotes:
        assert lines(quote) in lines(
            (TUTORIAL / f"normalize.{'cu' if language == 'cuda' else 'py'}").read_text()
        )
