"""Times the matrix products beside XLA: `python -m benchmarks.matmul [table ...]`."""

import concurrent.futures
import dataclasses
import functools
import importlib.util
import multiprocessing
import os
import statistics
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the GPU.

import jax
import jax.numpy as jnp
import numpy as np

import jax_cluster
from benchmarks import results, timer
from jax_cluster._ops.matmul.kernel import cost
from jax_cluster._ops.matmul.kernel.problem import Problem

Shape = tuple[int, int, int]  # M, N, K
matmul = functools.partial(jax_cluster.matmul, implementation="kernel")
gated_matmul = functools.partial(jax_cluster.gated_matmul, implementation="kernel")

LARGE = [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 14336, 4096), (8192, 4096, 14336), (4096, 6144, 4096)]
CORE = [(2048,) * 3, *LARGE, (1024, 1024, 16384), (128, 14336, 4096), (16, 4096, 14336), (4000, 5000, 3000)]
# Generation's, which read their weights once.
THIN = [(8, 6144, 4096), (64, 28672, 4096), (32, 128256, 4096)]
# XLA picks between cuBLAS and its own kernels by timing them, and may pick badly while other processes use the GPU.
CUBLAS = "cuBLAS"
SUSTAINED_FLOPS = 2.5e14  # A third of a second of work.


@dataclasses.dataclass(frozen=True)
class Row:
    label: str
    shapes: list[tuple[int, ...]]
    contenders: dict[str, Callable[..., Any]]
    flops: int
    dtype: Any = jnp.bfloat16
    calls: int = 5
    repeats: int = 1  # Of each call, with no pause between them.


def named(shape: Shape) -> str:
    return " × ".join(map(str, shape))


def flops(shape: Shape, products: int = 1) -> int:
    return 2 * products * shape[0] * shape[1] * shape[2]


def plain(shape: Shape, prefix: str = "", layout: str = "nn") -> Row:
    m, n, k = shape
    transpose_a, transpose_b = (letter == "t" for letter in layout)
    contenders = {
        "ours": functools.partial(matmul, transpose_a=transpose_a, transpose_b=transpose_b),
        "XLA": lambda a, b: jnp.dot(a.T if transpose_a else a, b.T if transpose_b else b),
    }
    contenders[CUBLAS] = contenders["XLA"]
    shapes = [(k, m) if transpose_a else (m, k), (n, k) if transpose_b else (k, n)]
    return Row(prefix + named(shape), shapes, contenders, flops(shape))


def random_rows(seed: int) -> list[Row]:
    exponents = np.random.default_rng(seed).uniform(5, 11, (30, 3)).tolist()
    return [
        plain((8 * round(2**m), 8 * round(2**n), 8 * round(2**k)), f"seed {seed}: ") for m, n, k in exponents
    ]


def transposed_rows() -> list[Row]:
    titles = {"nt": "a @ b.T ", "tn": "a.T @ b "}
    return [plain(shape, titles[layout], layout) for layout in titles for shape in (CORE[1], CORE[-1])]


def float8(shape: Shape, fast: bool) -> Row:
    """XLA's default is fast accumulation. Its float32 accumulation is shown too."""
    m, n, k = shape
    xla = lambda a, b, precision=None: jnp.dot(
        a, b.T, precision=precision, preferred_element_type=jnp.bfloat16
    )
    contenders = {"ours": functools.partial(matmul, transpose_b=True, fast_accumulation=fast), "XLA": xla}
    if not fast:
        contenders["XLA, float32 accumulation"] = functools.partial(xla, precision="highest")
    label = f"float8 {named(shape)}" + ", fast accumulation" * fast
    return Row(label, [(m, k), (n, k)], contenders, flops(shape), jnp.float8_e4m3fn)


def xla_swiglu(x: jax.Array, gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(x @ gate) * (x @ up)


def tokamax_swiglu(x: jax.Array, weights: jax.Array) -> jax.Array:
    import tokamax
    from absl import flags

    flags.FLAGS(["benchmark"])
    return tokamax.gated_linear_unit(x, weights, activation=jax.nn.silu, implementation="mosaic")


def swiglu(shape: Shape) -> Row:
    """tokamax wants both weights in one array, so it gets the last operand instead of the two before."""
    m, n, k = shape
    shapes = [(m, k), (k, n), (k, n)]
    contenders = {"ours": lambda *x: gated_matmul(*x[:3]), "XLA": lambda *x: xla_swiglu(*x[:3])}
    contenders[CUBLAS] = contenders["XLA"]
    if importlib.util.find_spec("tokamax"):
        shapes.append((k, 2, n))
        contenders["tokamax"] = lambda *x: tokamax_swiglu(x[0], x[3])
    return Row(f"SwiGLU {named(shape)}", shapes, contenders, flops(shape, 2))


def gated_mlp(tokens: int, width: int, hidden: int) -> Row:
    def step(mlp: Any, cotangent: jax.Array, *operands: jax.Array) -> Any:
        out, pull_back = jax.vjp(mlp, *operands)
        return out, pull_back(cotangent)

    on_xla = functools.partial(step, lambda x, gate, up, down: xla_swiglu(x, gate, up) @ down)
    return Row(
        f"Gated MLP {tokens} tokens, {width}, {hidden}, forward and backward",
        [(tokens, width), (tokens, width), (width, hidden), (width, hidden), (hidden, width)],
        {
            "ours": functools.partial(
                step, functools.partial(jax_cluster.gated_mlp, implementation="kernel")
            ),
            "ours in two calls": functools.partial(step, lambda *x: matmul(gated_matmul(*x[:3]), x[3])),
            "XLA": on_xla,
            CUBLAS: on_xla,
        },
        flops((tokens, hidden, width), 9),
        calls=2,
    )


def epilogue_rows(shape: Shape) -> list[Row]:
    m, n, k = shape
    gelu = {
        "ours": lambda a, b, bias: matmul(a, b, bias=bias, activation="gelu"),
        "XLA": lambda a, b, bias: jax.nn.gelu(a @ b + bias),
    }
    residual = {"ours": lambda a, b, x: matmul(a, b, residual=x), "XLA": lambda a, b, x: a @ b + x}
    return [
        Row(f"Bias and GELU {named(shape)}", [(m, k), (k, n), (n,)], gelu, flops(shape)),
        Row(f"Residual {named(shape)}", [(m, k), (k, n), (m, n)], residual, flops(shape)),
    ]


def clusters(shape: Shape, sustained: bool) -> Row:
    """The best config that pairs blocks, and the same tiles without."""
    m, n, k = shape
    problem = Problem(m=m, n=n, k=k, result_dtypes=(jnp.dtype(jnp.bfloat16),))
    paired = next(
        c for c in cost.candidates(problem, jax_cluster.device_info()) if c.cluster_m * c.cluster_n > 1
    )
    contenders = {
        "ours": matmul,
        "ours with clusters": functools.partial(matmul, config=paired),
        "ours without clusters": functools.partial(
            matmul, config=dataclasses.replace(paired, cluster_m=1, cluster_n=1)
        ),
        CUBLAS: jnp.dot,
    }
    calls, repeats = (1, round(SUSTAINED_FLOPS / flops(shape))) if sustained else (5, 1)
    label = f"{named(shape)}, {'sustained' if sustained else 'in bursts'}"
    return Row(label, [(m, k), (k, n)], contenders, flops(shape), calls=calls, repeats=repeats)


TABLES: dict[str, tuple[str, Callable[[int], list[Row]]]] = {
    "core": ("16-bit products", lambda _: [plain(shape) for shape in CORE]),
    "thin": ("Products with few rows", lambda _: [plain(shape) for shape in THIN]),
    "random": ("Products of random shapes", random_rows),
    "transposed": ("Transposed operands", lambda _: transposed_rows()),
    "float8": (
        "float8 products",
        lambda _: [float8(shape, fast) for fast in (True, False) for shape in LARGE[:2]],
    ),
    "fused": (
        "Fused products",
        lambda _: [swiglu(LARGE[2]), gated_mlp(8192, 4096, 14336), *epilogue_rows(LARGE[0])],
    ),
    "bursts": ("Clusters, in bursts", lambda _: [clusters(shape, False) for shape in (*LARGE, CORE[-1])]),
    "sustained": ("Clusters, sustained", lambda _: [clusters(shape, True) for shape in (*LARGE, CORE[-1])]),
}


def repeated(function: Callable[..., Any], repeats: int) -> Callable[..., Any]:
    def run(*operands: jax.Array) -> Any:
        for _ in range(repeats - 1):
            function(*operands)
        return function(*operands)

    return run


def measure(tables: list[str], seed: int, rounds: int, share: slice) -> list[tuple[str, float]]:
    """Compiles, then times, a share of the rows. Returns each row's table and speed beside the best peer."""
    rows = [(TABLES[table][0], row) for table in tables for row in TABLES[table][1](seed)][share]
    operand = functools.cache(timer.normal)
    by_calls: dict[int, dict[str, Any]] = {}
    for _, row in rows:
        operands = [operand(index, shape, row.dtype) for index, shape in enumerate(row.shapes)]
        for name, function in row.contenders.items():
            try:
                compiled = (
                    jax.jit(function)
                    .lower(*operands)
                    .compile({"xla_gpu_enable_triton_gemm": False} if name == CUBLAS else None)
                )
            except Exception as error:
                if name != "tokamax":
                    raise
                print(f"{row.label}: skipping tokamax, which fails with {error!r:.200}", flush=True)
                continue
            turns, contender = by_calls.setdefault(row.calls, {}), (repeated(compiled, row.repeats), operands)
            if row.repeats == 1:  # Or the first contender alone would bring the operands into L2.
                turns.setdefault(f"{row.label}/warm-up", contender)
            turns[f"{row.label}/{name}"] = contender
    times = {}
    for calls, contenders in by_calls.items():
        if calls == 1:  # The chip cools while the trace starts, which would favour whoever goes first.
            contenders = {"warm-up": next(iter(contenders.values()))} | contenders
        times |= timer.microseconds(contenders, rounds=rounds if calls > 1 else 1, calls=calls)
    ratios = []
    for title, row in rows:
        measured = {
            name: times[f"{row.label}/{name}"] / row.repeats
            for name in row.contenders
            if f"{row.label}/{name}" in times
        }
        results.record("matmul", title, row.label, measured, flops=row.flops)
        ratios.append(
            (
                title,
                min(time for name, time in measured.items() if not name.startswith("ours"))
                / measured["ours"],
            )
        )
    return ratios


def main() -> None:
    parser = timer.parser(__doc__, TABLES)
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    args = parser.parse_args()
    run = functools.partial(measure, args.tables or list(TABLES), args.seed, args.rounds)
    shares = [slice(index, None, args.processes) for index in range(args.processes)]
    with concurrent.futures.ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        ratios = [ratio for share in pool.map(run, shares) for ratio in share]
    for title in dict(ratios):
        table = [ratio for name, ratio in ratios if name == title]
        print(
            f"{title}: {statistics.geometric_mean(table):.3f} × the best peer (geometric mean), least {min(table):.3f}"
        )


if __name__ == "__main__":
    main()
