"""Times attention beside cuDNN, FlashAttention-3 and -4 and tokamax: `python -m benchmarks.attention [table ...]`."""

import concurrent.futures
import dataclasses
import functools
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the GPU.

import jax
import jax.numpy as jnp
import numpy as np

import jax_cluster
from benchmarks import results, timer

ours = functools.partial(jax_cluster.dot_product_attention, implementation="kernel")
FORWARD, BOTH = "Attention, forward", "Attention, forward and backward"
OPTIONS = "Attention options, forward and backward"


@dataclasses.dataclass(frozen=True)
class Shape:
    B: int
    T: int
    N: int
    H: int
    causal: bool = False
    K: int | None = None
    S: int | None = None
    window: int | None = None
    V: int | None = None  # The values' head dimension.

    def __str__(self) -> str:
        sizes = [f"{name}{size}" for name in "BTSNKHV" if (size := getattr(self, name))]
        return " ".join(sizes + ["causal"] * self.causal + [f"window {self.window}"] * bool(self.window))

    @property
    def arrays(self) -> list[tuple[int, ...]]:
        """Query, key, value and the output's cotangent."""
        queries, keys = (self.B, self.T, self.N, self.H), (self.B, self.S or self.T, self.K or self.N, self.H)
        return [queries, keys, *((*x[:3], self.V or self.H) for x in (keys, queries))]

    @property
    def flops(self) -> int:
        keys = self.window or (self.S or self.T) // (2 if self.causal else 1)
        return 2 * self.B * self.T * keys * self.N * (self.H + (self.V or self.H))


LLAMA = Shape(2, 8192, 32, 128, causal=True, K=8)
CORE = [
    Shape(2, 4096, 8, 64),
    Shape(4, 4096, 32, 64, causal=True),
    Shape(4, 4096, 16, 128),
    Shape(16, 1024, 16, 128, causal=True),
    LLAMA,
    Shape(1, 16384, 16, 128),
    Shape(2, 8192, 8, 256, causal=True),
]
OTHERS = [Shape(1, 512, 8, 128, S=32768), Shape(1, 16384, 32, 128, causal=True, K=8, window=1024)]


def contenders(shape: Shape) -> dict[str, Callable[..., jax.Array]]:
    options: dict[str, Any] = {"is_causal": shape.causal}
    if shape.window:
        options["local_window_size"] = (shape.window - 1, 0)
    found: dict[str, Callable[..., jax.Array]] = {
        "ours": functools.partial(ours, **options),
        "cuDNN": functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **options),
    }
    if importlib.util.find_spec("flash_attn3_jax") and shape.H <= 128 and not shape.window:
        import flash_attn3_jax

        found["FA3"] = functools.partial(flash_attn3_jax.flash_mha, is_causal=shape.causal)
    if importlib.util.find_spec("tokamax"):
        import tokamax
        from absl import flags

        flags.FLAGS(["benchmark"])
        found["tokamax"] = functools.partial(
            tokamax.dot_product_attention, implementation="mosaic", **options
        )
    return found


def forward(attend: Callable[..., jax.Array]) -> Any:
    return jax.jit(lambda q, k, v, _, arrays=None: attend(q, k, v, **arrays or {}))


def forward_and_backward(attend: Callable[..., jax.Array]) -> Any:
    """Further arrays go to `attend` by keyword. Those of floating point are differentiated."""

    def run(q: jax.Array, k: jax.Array, v: jax.Array, d_output: jax.Array, arrays: Any = None) -> Any:
        arrays = arrays or {}
        floats = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        output, pull_back = jax.vjp(
            lambda q, k, v, floats: attend(q, k, v, **arrays | floats), q, k, v, floats
        )
        return output, pull_back(d_output)

    return jax.jit(run)


def operands(shape: Shape) -> list[jax.Array]:
    return [timer.normal(seed, dims) for seed, dims in enumerate(shape.arrays)]


def on_torch(attend: Callable[..., Any], arrays: list[jax.Array], has_backward: bool) -> timer.Contender:
    """A PyTorch function of query, key and value, called once so that it is compiled."""
    import torch

    *inputs, d_output = map(torch.from_dlpack, arrays)
    inputs = [x.requires_grad_(has_backward) for x in inputs]

    def run() -> None:
        output = attend(*inputs)
        if has_backward:
            torch.autograd.grad(output, inputs, d_output)
        torch.cuda.synchronize()

    run()
    return run, ()


def flash_attention_4(shape: Shape) -> Callable[..., Any] | None:
    """If it is installed. FlashAttention-2's package has the same name."""
    if not (importlib.util.find_spec("flash_attn") and importlib.util.find_spec("flash_attn.cute")):
        return None
    from flash_attn.cute import flash_attn_func

    window = (shape.window - 1, 0) if shape.window else (None, None)
    return lambda *x: flash_attn_func(*x, causal=shape.causal, window_size=window)[0]


def beside_peers(shape: Shape, rounds: int) -> dict[str, float]:
    """Returns our speed in each pass, relative to the fastest peer."""
    args, attends = operands(shape), contenders(shape)
    passes = {FORWARD: (forward, "forward", 1), BOTH: (forward_and_backward, "forward and backward", 3.5)}
    compiled: dict[str, timer.Contender] = {}
    for (table, (build, _, _)), (name, attend) in itertools.product(passes.items(), attends.items()):
        try:
            compiled[f"{table}/{name}"] = (build(attend).lower(*args).compile(), args)
        except Exception as error:
            if name in ("ours", "cuDNN"):
                raise
            print(f"{table}, {shape}: {name} refuses: {error!r:.200}", flush=True)
    if peer := flash_attention_4(shape):
        compiled |= {f"{table}/FA4": on_torch(peer, args, table == BOTH) for table in passes}
    times, ratios = timer.microseconds(compiled, rounds=rounds, calls=3), {}
    for table, (_, suffix, work) in passes.items():
        row = {name: times[f"{table}/{name}"] for name in [*attends, "FA4"] if f"{table}/{name}" in times}
        title = table if shape in CORE else "Attention, few queries or a window"
        results.record("attention", title, f"{shape}, {suffix}", row, flops=int(work * shape.flops))
        ratios[table] = min(time for name, time in row.items() if name != "ours") / row["ours"]
    return ratios if shape in CORE else {}


def option_costs(rounds: int) -> dict[str, float]:
    B, T, N = LLAMA.B, LLAMA.T, LLAMA.N
    documents = np.repeat(np.arange(5, dtype=np.int32), [300, 700, 1192, 2000, 4000])
    packed = {"segment_ids": np.tile(documents, (B, 1))}
    variants: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # Static options, and arrays.
        "plain": ({}, {}),
        "T = 8191": ({}, {}),
        "sinks": ({}, {"sinks": timer.normal(4, (N,), jnp.float32)}),
        "soft cap": ({"logits_soft_cap": 30.0}, {}),
        "deterministic gradients": ({"deterministic_gradients": True}, {}),
        "the causal rule as a [T, S] mask": ({"is_causal": False}, {"mask": np.tri(T, dtype=bool)}),
        "a [1, N, 1, S] bias with its gradient": ({}, {"bias": timer.normal(5, (1, N, 1, T))}),
        "five packed documents": ({}, packed),
        "five packed documents, deterministic gradients": ({"deterministic_gradients": True}, packed),
    }
    whole, ragged, compiled = operands(LLAMA), operands(dataclasses.replace(LLAMA, T=T - 1)), {}
    for name, (options, arrays) in variants.items():
        args = (*(ragged if name == "T = 8191" else whole), jax.device_put(arrays))
        step = forward_and_backward(functools.partial(ours, **{"is_causal": True} | options))
        compiled[name] = (step.lower(*args).compile(), args)
    times = timer.microseconds(compiled, rounds=rounds, calls=3)
    for name in list(variants)[1:]:
        row = {"ours": times[name], "ours without the option": times["plain"]}
        results.record("attention", OPTIONS, f"{LLAMA}: {name}", row)
    return {}


def on_cudnn(rounds: int) -> dict[str, float]:
    """What a GPU without the kernels gets, beside `jax.nn` on the same cuDNN."""
    shape = Shape(4, 4096, 16, 128, K=4)
    lengths, arrays = np.int32([4096, 4000, 3072, 2055]), operands(shape)
    variants: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # Static options, and arrays.
        "full": ({}, {}),
        "causal": ({"is_causal": True}, {}),
        "window 1024": ({"is_causal": True, "local_window_size": (1023, 0)}, {}),
        "lengths": ({}, {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}),
        "mask": ({}, {"mask": np.tri(shape.T, dtype=bool)}),
        "bias": ({}, {"bias": timer.normal(4, (1, shape.N, shape.T, shape.T))}),
    }
    attends = {"ours": jax_cluster.dot_product_attention, "cuDNN": jax.nn.dot_product_attention}
    passes = {"forward": forward, "forward and backward": forward_and_backward}
    for (variant, (options, more)), (suffix, build) in itertools.product(variants.items(), passes.items()):
        args, compiled = (*arrays, jax.device_put(more)), {}
        for name, attend in attends.items():
            step = build(functools.partial(attend, implementation="cudnn", **options))
            compiled[name] = (step.lower(*args).compile(), args)
        times = timer.microseconds(compiled, rounds=rounds, calls=3)
        results.record("attention", "Attention on cuDNN", f"{shape}: {variant}, {suffix}", times)
    return {}


def footprint(rounds: int) -> dict[str, float]:
    """The memory beyond inputs, outputs and gradients, and the time to compile a first call."""
    for T in (16384, 163840):
        shape = Shape(1, T, 4, 128, causal=True)
        args, start = operands(shape), time.perf_counter()
        step = forward_and_backward(functools.partial(ours, is_causal=True)).lower(*args).compile()
        facts = {
            "compile_seconds": round(time.perf_counter() - start, 1),
            "temporary_bytes": step.memory_analysis().temp_size_in_bytes,
        }
        print(f"{shape}: {facts}", flush=True)
        times = timer.microseconds({"ours": (step, args)}, rounds=min(rounds, 2), calls=1)
        results.record(
            "attention", "Attention, memory", str(shape), times, flops=int(3.5 * shape.flops), **facts
        )
    return {}


TABLES: dict[str, list[Callable[[int], dict[str, float]]]] = {
    "options": [option_costs],
    "peers": [functools.partial(beside_peers, shape) for shape in CORE + OTHERS],
    "cudnn": [on_cudnn],
    "memory": [footprint],
}


def main() -> None:
    args = timer.parser(__doc__, TABLES).parse_args()
    with concurrent.futures.ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        tables = args.tables or list(TABLES)
        jobs = [
            pool.submit(job, args.rounds) for table in tables if table != "memory" for job in TABLES[table]
        ]
        rows = [job.result() for job in jobs]
        if "memory" in tables:  # Alone, since it times a compilation.
            pool.submit(footprint, args.rounds).result()
    for table in (FORWARD, BOTH):
        if ratios := [row[table] for row in rows if table in row]:
            mean = statistics.geometric_mean(ratios)
            print(f"{table}: {mean:.3f} × the fastest peer (geometric mean), least {min(ratios):.3f}")


if __name__ == "__main__":
    main()
