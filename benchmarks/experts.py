"""Times the grouped products and `moe_mlp` beside their peers: `python -m benchmarks.experts [table ...]`."""

import dataclasses
import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the GPU.

import jax
import jax.numpy as jnp
import numpy as np

import jax_cluster
from benchmarks import results, timer
from benchmarks.timer import Contender

Shape = tuple[int, int, int, int]  # M, N, K, G
ragged_dot = functools.partial(jax_cluster.ragged_dot, implementation="kernel")

LARGE = {
    "Qwen3, up": (65536, 1536, 2048, 128),
    "Qwen3, down": (65536, 2048, 768, 128),
    "Mixtral": (16384, 14336, 4096, 8),
    "gpt-oss": (32768, 5760, 2880, 32),
    "a shard of DeepSeek-V3": (32768, 4096, 7168, 8),
}
GENERATION = 512, 1536, 2048, 128
LAX_BYTES = 4 << 30  # `lax.ragged_dot` repeats its left operand G times, and is left out where that is more.


@dataclasses.dataclass(frozen=True)
class Row:
    label: str
    contenders: Callable[[], dict[str, Contender]]  # Makes the arrays and compiles.
    facts: dict[str, int]


def usual_sizes(rows: int, groups: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    return rng.multinomial(rows, rng.dirichlet(np.full(groups, 4.0))).astype(np.int32)


def even_sizes(rows: int, groups: int) -> np.ndarray:
    return np.diff(np.arange(groups + 1) * rows // groups).astype(np.int32)


def skewed_sizes(rows: int, groups: int) -> np.ndarray:
    """Half of all rows in one group, and half of the groups empty."""
    sizes = [rows - rows // 2, *even_sizes(rows // 2, groups // 2 - 1), *[0] * (groups - groups // 2)]
    return np.random.default_rng(0).permutation(sizes).astype(np.int32)


def compiled(
    function: Callable[..., jax.Array], floats: Sequence[jax.Array], *others: Any, both: bool
) -> Contender:
    """With `both`, also the gradients of the `floats`."""
    others = jax.device_put(others)
    if not both:
        return timer.compiled(function, *floats, *others)

    def both_passes(d_out: jax.Array, floats: Sequence[jax.Array], *others: jax.Array) -> Any:
        out, pull_back = jax.vjp(lambda *floats: function(*floats, *others), *floats)
        return out, pull_back(d_out)

    return timer.compiled(
        both_passes, operand(9, jax.eval_shape(function, *floats, *others).shape), floats, *others
    )


@functools.cache
def operand(seed: int, shape: tuple[int, ...]) -> jax.Array:
    return timer.normal(seed, shape)


def factors(shape: Shape) -> list[jax.Array]:
    m, n, k, groups = shape
    return [operand(0, (m, k)), operand(1, (groups, k, n))]


def cutlass(shape: Shape, sizes: np.ndarray, both: bool) -> Contender:
    """PyTorch's grouped product, on the same memory. The profiler sees its kernels too."""
    import torch

    lhs, rhs, d_out = (torch.from_dlpack(x) for x in (*factors(shape), operand(9, shape[:2])))
    inputs = [x.requires_grad_(both) for x in (lhs, rhs)]
    ends = torch.tensor(np.cumsum(sizes), dtype=torch.int32, device=lhs.device)

    def run() -> None:
        out = torch._grouped_mm(*inputs, offs=ends)
        if both:
            torch.autograd.grad(out, inputs, d_out)
        torch.cuda.synchronize()

    run()
    return run, ()


def tokamax(shape: Shape, sizes: np.ndarray, both: bool) -> Contender:
    import tokamax
    from absl import flags

    flags.FLAGS(["benchmark"])
    return compiled(
        functools.partial(tokamax.ragged_dot, implementation="mosaic"), factors(shape), sizes, both=both
    )


def beside_peers(shape: Shape, both: bool) -> dict[str, Contender]:
    (m, _, k, groups), (lhs, rhs) = shape, factors(shape)
    sizes = usual_sizes(m, groups)
    contenders = {"ours": compiled(ragged_dot, (lhs, rhs), sizes, both=both)}
    if shape == GENERATION:
        contenders["read ceiling"] = timer.compiled(lambda x: x.sum(-1, jnp.float32), rhs[sizes > 0])
    else:
        dense = functools.partial(jax_cluster.matmul, implementation="kernel")
        contenders["dense ceiling"] = compiled(dense, (lhs, rhs[0]), both=both)
    if 2 * groups * m * k <= LAX_BYTES:
        contenders["lax.ragged_dot"] = compiled(jax.lax.ragged_dot, (lhs, rhs), sizes, both=both)
    for name, package, make in [("CUTLASS", "torch", cutlass), ("tokamax", "tokamax", tokamax)]:
        if importlib.util.find_spec(package):
            try:
                contenders[name] = make(shape, sizes, both)
            except Exception as error:
                print(f"{shape}: skipping {name}, which fails with {error!r:.200}", flush=True)
    return contenders


def skewed(shape: Shape, both: bool) -> dict[str, Contender]:
    run, arguments = compiled(ragged_dot, factors(shape), skewed_sizes(shape[0], shape[3]), both=both)
    even = jnp.asarray(even_sizes(shape[0], shape[3]))
    return {"ours": (run, arguments), "ours on even groups": (run, (*arguments[:-1], even))}


def composed_layer(
    x: jax.Array,
    w_gate: jax.Array,
    w_up: jax.Array,
    w_down: jax.Array,
    weights: jax.Array,
    experts: jax.Array,
) -> jax.Array:
    """`moe_mlp` as a user would write it on our `ragged_dot`."""
    order = jnp.argsort(experts.ravel())
    sizes = jnp.bincount(experts.ravel(), length=len(w_gate))
    rows = jnp.take(x, order // experts.shape[1], axis=0, mode="clip")
    hidden = jax.nn.silu(ragged_dot(rows, w_gate, sizes)) * ragged_dot(rows, w_up, sizes)
    outputs = ragged_dot(hidden, w_down, sizes)
    by_token = jnp.take(outputs, jnp.argsort(order), axis=0, mode="clip", unique_indices=True)
    return (by_token.reshape(*experts.shape, -1) * weights[..., None]).sum(1).astype(x.dtype)


def fused_layer(*arrays: jax.Array) -> jax.Array:
    x, w_gate, w_up, w_down, weights, experts = arrays
    return jax_cluster.moe_mlp(x, w_gate, w_up, w_down, experts, weights, implementation="kernel")


def layer(tokens: int, width: int, hidden: int, count: int, choices: int, both: bool) -> dict[str, Contender]:
    rng = np.random.default_rng(0)
    logits = np.log(rng.dirichlet(np.full(count, 4.0))) + rng.gumbel(size=(tokens, count))
    experts = np.argsort(-logits)[:, :choices].astype(np.int32)
    matrices = (count, width, hidden), (count, width, hidden), (count, hidden, width)
    floats = [
        operand(0, (tokens, width)),
        *(operand(seed, shape) * shape[1] ** -0.5 for seed, shape in enumerate(matrices, 1)),
        jax.nn.softmax(timer.normal(4, experts.shape, jnp.float32)),
    ]
    layers = {"ours": fused_layer, "ragged_dot, argsort and take": composed_layer}
    return {name: compiled(function, floats, experts, both=both) for name, function in layers.items()}


def passes(both: bool) -> str:
    return "forward and backward" if both else "forward"


def named(shape: Shape) -> str:
    return f"{' × '.join(map(str, shape[:3]))}, G{shape[3]}"


def large_row(
    model: str, make: Callable[[Shape, bool], dict[str, Contender]], both: bool, prefix: str = ""
) -> Row:
    m, n, k, _ = shape = LARGE[model]
    label = f"{prefix}{named(shape)} ({model}), {passes(both)}"
    return Row(label, functools.partial(make, shape, both), {"flops": (6 if both else 2) * m * n * k})


def generation_row() -> Row:
    m, n, k, groups = GENERATION
    weights = 2 * n * k * int(np.count_nonzero(usual_sizes(m, groups)))
    return Row(named(GENERATION), functools.partial(beside_peers, GENERATION, False), {"bytes": weights})


def layer_row(tokens: int, both: bool) -> Row:
    width, hidden, count, choices = 2048, 768, 128, 8
    return Row(
        f"{tokens} tokens, D{width} F{hidden} E{count} k{choices}, {passes(both)}",
        functools.partial(layer, tokens, width, hidden, count, choices, both),
        {"flops": (18 if both else 6) * tokens * choices * width * hidden},
    )


TABLES: dict[str, tuple[str, list[Row]]] = {
    "forward": ("Grouped products, forward", [large_row(model, beside_peers, False) for model in LARGE]),
    "both": (
        "Grouped products, forward and backward",
        [large_row(model, beside_peers, True) for model in LARGE],
    ),
    "generation": ("Grouped products in generation", [generation_row()]),
    "skewed": (
        "Skewed groups",
        [large_row(model, skewed, both, "Skewed ") for model in list(LARGE)[:3] for both in (False, True)],
    ),
    "layer": ("A layer of experts", [layer_row(8192, True), layer_row(8192, False), layer_row(64, False)]),
}


def prepare(table: str, index: int, rounds: int) -> Callable[[], None]:
    title, row = TABLES[table][0], TABLES[table][1][index]
    contenders = row.contenders()
    return lambda: results.record(
        "experts", title, row.label, timer.microseconds(contenders, rounds), **row.facts
    )


def main() -> None:
    args = timer.parser(__doc__, TABLES).parse_args()
    places = [(table, index) for table in args.tables or TABLES for index in range(len(TABLES[table][1]))]
    timer.in_waves([functools.partial(prepare, *place, args.rounds) for place in places], args.processes)


if __name__ == "__main__":
    main()
