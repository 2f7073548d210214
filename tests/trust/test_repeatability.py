"""Every kernel repeats its bits, and does not hang, while another stream holds some of the SMs."""

import contextlib
import ctypes
import dataclasses
import pathlib
import subprocess

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.support.compiled import cuda_tool
from tests.trust.programs import Attention, every_kernel

RUNS = 1000


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    nvcc, built = pathlib.Path(cuda_tool("nvcc")), tmp_path_factory.mktemp("busy") / "busy_stream.so"
    flags = ["-arch=sm_90", "-shared", "-Xcompiler=-fPIC,-Wall,-Werror", f"-L{nvcc.parents[1] / 'lib'}"]
    subprocess.run(
        [nvcc, *flags, pathlib.Path(__file__).with_name("busy_stream.cu"), "-o", built], check=True
    )
    return ctypes.CDLL(str(built))


@contextlib.contextmanager
def busy_stream(library):
    library.Start()
    try:
        yield
    finally:
        launches = library.Stop()
    assert launches, "the other stream ran nothing"


@jax.jit
def count_if_changed(count, results, first):
    bits = lambda x: lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    changed = jax.tree.map(lambda x, y: (bits(x) != bits(y)).any(), results, first)
    return count + jnp.stack(jax.tree.leaves(changed)).any()


def test_the_busy_stream_builds(library):
    assert library.Start and library.Stop


@pytest.mark.gpu
@pytest.mark.parametrize("name", every_kernel())
def test_bits_repeat_beside_a_busy_stream(name, library):
    program = every_kernel()[name]
    if isinstance(program, Attention):
        program = Attention(dataclasses.replace(program.case, deterministic=True))
    run, arguments = jax.jit(program.function("kernel")), program.draw(0)
    on_device = jax.device_put(arguments)
    first = run(*on_device)
    program.check(arguments, jax.device_get(first))
    changed = count_if_changed(jnp.int32(0), first, first)
    with busy_stream(library):
        for _ in range(RUNS):
            changed = count_if_changed(changed, run(*on_device), first)
        assert changed == 0
