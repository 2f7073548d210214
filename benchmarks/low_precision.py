"""Times quantised weights and float8 training: `python -m benchmarks.low_precision [table ...]`."""

import dataclasses
import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the GPU.

import jax
import jax.numpy as jnp

import jax_cluster
from benchmarks import experts, results, timer
from benchmarks.timer import Contender
from jax_cluster import Quantized, quantize

FLOAT8 = jnp.float8_e4m3fn
WEIGHTS = 28672, 8192
MLP = 8192, 4096, 14336  # Tokens, width and hidden width.
FORMATS: dict[str, Callable[[jax.Array], Quantized]] = {  # Of weights whose last axis is contracted.
    "int8 by column": functools.partial(quantize, dtype=jnp.int8, block=(1, None)),
    "int4 in groups of 128": functools.partial(quantize, dtype=jnp.int4, block=(1, 128)),
    "float4 in groups of 32": functools.partial(
        quantize, dtype=jnp.float4_e2m1fn, block=(1, 32), scale_dtype=jnp.float8_e8m0fnu
    ),
}
matmul = functools.partial(jax_cluster.matmul, implementation="kernel")
Found = tuple[dict[str, Contender], dict[str, int]]  # The contenders, and the facts of `results.record`.


@dataclasses.dataclass(frozen=True)
class Row:
    label: str
    make: Callable[[], Found]


def stored_bytes(x: Quantized) -> int:
    return sum(y.size * jax.dtypes.itemsize_bits(y.dtype) // 8 for y in jax.tree.leaves(x))


def weights(name: str, rows: int, depth_is_last: bool, shape: tuple[int, int] = WEIGHTS) -> Found:
    x, wide = timer.normal(0, (rows, shape[1])), timer.normal(1, shape)
    w = FORMATS[name](wide)
    if not depth_is_last:
        w, wide = Quantized(w.values.T, w.scales.T), wide.T
    ours = functools.partial(matmul, transpose_b=depth_is_last)

    def on_xla(x: jax.Array, w: Quantized) -> jax.Array:
        oriented = lambda y: y.T if depth_is_last else y
        if oriented(w.scales).shape[0] > 1:
            return x @ oriented(w.dequantize(x.dtype))
        return ((x @ oriented(w.values.astype(x.dtype))) * oriented(w.scales)).astype(x.dtype)

    found = {"ours": timer.compiled(ours, x, w), "ours in bfloat16": timer.compiled(ours, x, wide)}
    with timer.exclusive_gpu():  # XLA times its candidates while it compiles.
        found["XLA"] = timer.compiled(on_xla, x, w)
    return found, {"flops": 2 * rows * w.values.size} if rows > 256 else {"bytes": stored_bytes(w)}


def generation(name: str) -> Found:
    rows, n, k, groups = experts.GENERATION
    x, wide, sizes = (
        timer.normal(0, (rows, k)),
        timer.normal(1, (groups, n, k)),
        experts.usual_sizes(rows, groups),
    )
    ours, w = functools.partial(experts.ragged_dot, transpose_rhs=True), FORMATS[name](wide)
    pairs = ("ours", w), ("ours in bfloat16", wide)
    found = {label: timer.compiled(ours, x, y, jax.device_put(sizes)) for label, y in pairs}
    return found, {"bytes": stored_bytes(w) // groups * int((sizes > 0).sum())}


def cublas(a: Quantized, b: Quantized) -> Contender:
    """PyTorch's block-scaled product, on the same memory. It wants `a`'s scales column by column."""
    import torch

    left, right = (torch.from_dlpack(x.values.view(jnp.uint8)).view(torch.float8_e4m3fn) for x in (a, b))
    of_left, of_right = torch.from_dlpack(a.scales.T).T, torch.from_dlpack(b.scales).T

    def run() -> None:
        torch._scaled_mm(left, right.T, of_left, of_right, out_dtype=torch.bfloat16)
        torch.cuda.synchronize()

    run()
    return run, ()


def block_scaled(m: int, n: int, k: int) -> Found:
    a = quantize(timer.normal(0, (m, k)), FLOAT8, block=(1, 128))
    b = quantize(timer.normal(1, (n, k)), FLOAT8, block=(128, 128))
    ours = functools.partial(matmul, transpose_b=True)
    found = {
        "ours": timer.compiled(ours, a, b),
        "ours with no scales": timer.compiled(ours, a.values, b.values),
    }
    if importlib.util.find_spec("torch"):
        try:
            found["cuBLAS"] = cublas(a, b)
        except Exception as error:
            print(f"skipping cuBLAS, which fails with {error!r:.200}", flush=True)
    return found, {"flops": 2 * m * n * k}


def mlp(recipe: Any, sizes: tuple[int, int, int] = MLP) -> Found:
    tokens, width, hidden = sizes
    shapes = (tokens, width), (width, hidden), (width, hidden), (hidden, width)
    arrays = [timer.normal(i, shape) * (shape[0] ** -0.5 if i else 1) for i, shape in enumerate(shapes)]

    def layer(recipe: Any, x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        gated = jax_cluster.gated_matmul(x, gate, up, recipe=recipe, implementation="kernel")
        return matmul(gated, down, recipe=recipe)

    pairs = ("ours", recipe), ("ours in bfloat16", None)
    found = {name: experts.compiled(functools.partial(layer, own), arrays, both=True) for name, own in pairs}
    return found, {"flops": 18 * tokens * width * hidden}


def weight_rows(counts: tuple[int, ...], depth_is_last: bool) -> list[Row]:
    return [
        Row(
            f"{name}, {'[N, K]' if depth_is_last else '[K, N]'}, M = {rows}",
            functools.partial(weights, name, rows, depth_is_last),
        )
        for name in FORMATS
        for rows in counts
    ]


BLOCK_SCALED = (4096, 7168, 16384), (8192, 14336, 4096), (4096, 4096, 7168), (4096, 24576, 1536)
TABLES = {
    "blocks": (
        "Block-scaled float8 products",
        [Row(" × ".join(map(str, shape)), functools.partial(block_scaled, *shape)) for shape in BLOCK_SCALED],
    ),
    "training": (
        "A gated MLP in float8, both passes",
        [Row(recipe, functools.partial(mlp, recipe)) for recipe in ("float8_rows", "float8_blocks")],
    ),
    "weights": ("Quantised weights, few rows", weight_rows((1, 16, 64), True) + weight_rows((16,), False)),
    "prompts": ("Quantised weights, many rows", weight_rows((4096,), True)),
    "experts": (
        "Quantised experts in generation",
        [Row(f"{name}, experts", functools.partial(generation, name)) for name in list(FORMATS)[1:]],
    ),
}


def prepare(title: str, row: Row, rounds: int) -> Callable[[], None]:
    found, facts = row.make()
    return lambda: results.record(
        "low_precision", title, row.label, timer.microseconds(found, rounds), **facts
    )


def main() -> None:
    timer.run_tables(timer.parser(__doc__, TABLES).parse_args(), TABLES, prepare)


if __name__ == "__main__":
    main()
