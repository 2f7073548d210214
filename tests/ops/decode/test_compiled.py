"""What the compilers made of the kernels, their headers and their callers. Needs no GPU."""

import functools
import importlib.util
import pathlib
import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import pytest

from jax_cluster import KVCache, decode_attention, decode_step
from jax_cluster._runtime import dispatch
from tests.ops.decode.cases import BF16, F32, FP8
from tests.support.compiled import (
    assert_pipelined,
    compile_for_h100,
    compiled_with_reports,
    cuda_tool,
    kernel_reports,
    lower_for_h100,
)

FFI = pathlib.Path(__file__).parents[3] / "ffi"
EXTENSION = importlib.util.find_spec("jax_cluster._ext")

needs_extension = pytest.mark.skipif(EXTENSION is None, reason="needs the CUDA extension")


@needs_extension
def test_kernels_use_tma_and_tensor_cores_and_do_not_spill():
    tool = pathlib.Path(cuda_tool("cuobjdump"))
    path = {"PATH": str(pathlib.Path(cuda_tool("nvdisasm")).parent)}
    _, *pieces = re.split(
        r"Function : (\w+)", subprocess.check_output([tool, "-sass", EXTENSION.origin], text=True, env=path)
    )
    kernels = {name: sass for name, sass in zip(pieces[::2], pieces[1::2], strict=True) if "_decode_" in name}
    attend = {
        f"jax_cluster_decode_attend_{dtype}_h{dim}_r{rows}"
        for dtype in ("bfloat16", "float16", "float8", "int8")
        for dim in (64, 96, 128, 256)
        for rows in ((8,) if dim == 256 else (8, 16))
    }
    assert kernels.keys() == attend | {f"jax_cluster_decode_{name}" for name in ("merge", "append", "write")}
    for name, sass in kernels.items():
        assert not re.search(r"\b(STL|LDL)\b", sass), f"{name} uses local memory"
    for name in attend:
        for instruction in "UTMALDG", "LDSM", "HMMA.16816.F32", "USETMAXREG":
            assert instruction in kernels[name], f"{name} has no {instruction}"
        # A step's append kernel is nearly always done in time, so a missing wait would seldom show in a result.
        assert kernels[name].count("ACQBULK") == 2, (
            f"the producers and the consumers of {name} must both wait"
        )
        assert re.findall(r"(@\S+ +)?PREEXIT", kernels[name]) != [""], f"{name} lets any kernel start early"


def test_the_plan_and_the_index_arithmetic_on_the_host(tmp_path):
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    flags = ["-std=c++17", "-O1", "-Wall", "-Wextra", "-Werror", f"-I{FFI}"]
    traps = ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]  # For signed overflow, above all.
    subprocess.run(
        [compiler, *flags, *traps, FFI / "tests/plan_test.cc", "-o", tmp_path / "test"], check=True
    )
    subprocess.run([tmp_path / "test"], check=True)


def shaped(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


@needs_extension
@pytest.mark.parametrize("writer", ["step", "append", "scatter"])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_a_donated_cache_in_a_scan_is_never_copied(writer, layout, monkeypatch):
    monkeypatch.setattr(dispatch, "_machine_obstacle", lambda: None)

    def layers(cache, query, key, lengths, table, cos):
        def layer(carry, index):
            query, cache = carry
            options = {"layer": index, "implementation": "kernel"}
            if writer == "step":
                return decode_step(query, key, key, cache, lengths, table, rope=(cos, cos), **options), None
            new = key.astype(F32) if writer == "scatter" else key
            cache = cache.append(new, new, lengths[:, None] - 1, table, layer=index)
            return (decode_attention(query, cache, lengths, table, **options), cache), None

        query, cache = jax.lax.scan(layer, (query, cache), jnp.arange(32))[0]
        return query, cache.move(lengths[:, None], lengths[:, None] - 1, table)

    cache = jax.eval_shape(lambda: KVCache.zeros(8192, 16, 8, 128, BF16, layers=32, layout=layout))
    indices = shaped(32, dtype=jnp.int32), shaped(32, 256, dtype=jnp.int32)
    arguments = cache, shaped(32, 1, 32, 128), shaped(32, 1, 8, 128), *indices, shaped(4096, 64, dtype=F32)
    program = compile_for_h100(layers, *arguments, donate_argnums=0)
    assert ("jax_cluster_decode_write" in program.as_text()) == (writer == "append")
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes == 2 * 2 * cache.k.size
    assert memory.temp_size_in_bytes < 32 << 20


@needs_extension
def test_options_add_no_work_around_the_call():
    cache = jax.eval_shape(
        lambda: KVCache.zeros(64, 16, 8, 128, FP8, layers=2, k_scale=1.0, v_scale=jnp.ones((2, 8)))
    )

    def attend(query, cache, lengths, table, mask, sinks):
        options = {"layer": 1, "scale": 0.1, "local_window_size": 99, "draft_mask": mask, "sinks": sinks}
        return functools.partial(decode_attention, implementation="kernel", **options)(
            query, cache, lengths, table
        )

    indices = shaped(2, dtype=jnp.int32), shaped(2, 32, dtype=jnp.int32)
    program = compile_for_h100(
        attend, shaped(2, 4, 32, 128), cache, *indices, shaped(4, 4, dtype=bool), shaped(32)
    ).as_text()
    assert program.count("custom-call(") == 1
    assert not re.search(r" (fusion|copy)\(", program)


def test_the_fallback_multiplies_in_the_caches_dtype():
    """Widened, the gathered pages would take twice the memory and a slower product."""
    cache = jax.eval_shape(lambda: KVCache.zeros(512, 16, 8, 128, BF16))
    indices = shaped(8, dtype=jnp.int32), shaped(8, 64, dtype=jnp.int32)
    attend = functools.partial(decode_attention, implementation="xla")
    text = lower_for_h100(attend, shaped(8, 4, 32, 128), cache, *indices).as_text()
    assert re.findall(r"dot_general.*x(\w+)>, tensor<.*x(\w+)>\) ->", text) == [("bf16", "bf16")] * 2


def test_the_fallback_does_not_copy_the_keys_for_few_rows():
    cache = jax.eval_shape(lambda: KVCache.zeros(2048, 16, 8, 128, BF16))
    indices = shaped(8, dtype=jnp.int32), shaped(8, 256, dtype=jnp.int32)
    attend = functools.partial(decode_attention, implementation="xla")
    program = compile_for_h100(attend, shaped(8, 32, 128), cache, *indices)
    assert program.memory_analysis().temp_size_in_bytes < 1.5 * cache.v.size * cache.v.dtype.itemsize


def test_a_packed_step_in_a_scan_is_pipelined_and_needs_little_memory(monkeypatch):
    monkeypatch.setattr(dispatch, "_machine_obstacle", lambda: None)

    def layers(cache, query, key, lengths, table, starts, cos):
        def layer(carry, index):
            options = {"layer": index, "query_starts": starts, "rope": (cos, cos), "implementation": "kernel"}
            return decode_step(carry[0], key, key, carry[1], lengths, table, **options), None

        return jax.lax.scan(layer, (query, cache), jnp.arange(32))[0]

    cache = jax.eval_shape(lambda: KVCache.zeros(8192, 16, 8, 128, BF16, layers=32))
    indices = [shaped(*shape, dtype=jnp.int32) for shape in ((64,), (64, 8192), (65,))]
    arguments = cache, shaped(512, 32, 128), shaped(512, 8, 128), *indices, shaped(4096, 64, dtype=F32)
    program, reports = compiled_with_reports(layers, *arguments, donate_argnums=0)
    (kernel,) = (report for report in reports if "paged_128x128" in report.name)
    assert_pipelined("paged", kernel)
    assert len(reports) == 3 and not any(report.spilled_bytes for report in reports)
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes == 2 * 2 * cache.k.size and memory.temp_size_in_bytes < 32 << 20


def test_the_latent_kernel_waits_for_its_products():
    cache = jax.eval_shape(lambda: KVCache.zeros(64, 64, 1, 576, BF16, value_dim=512))
    attend = functools.partial(decode_attention, num_splits=1, implementation="kernel")
    indices = shaped(4, dtype=jnp.int32), shaped(4, 16, dtype=jnp.int32)
    _, kernel, *_ = kernel_reports(attend, shaped(4, 128, 576), cache, *indices)
    assert_pipelined("latent", kernel)
    assert not kernel.spilled_bytes
