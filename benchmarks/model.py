"""Models of the shapes of Llama-3-8B and Qwen3-30B-A3B, with random weights, on `jax_cluster` and on plain JAX.

    python -m benchmarks.model [workload ...]

Contenders share their weights and caches and take turns by wall clock, since a sustained load meets the
card's power limit. Layers are unrolled, each with a cache of its own, so that nobody pays for slicing.
Training and prefill are bound by that limit, and generation by reading the weights and the cache.
Needs 55 GB of GPU memory, and for the experts tokamax.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import functools
import importlib.util
import pathlib
import re
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_cluster
from benchmarks import results, timer

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "examples"))
import llama
import operations
import weight_formats

CONFIG = llama.LLAMA3_8B
TOKENS = 8192
PAGE_SIZE = 64
ROUNDS = 4
WARM_SECONDS = 4  # Until the clock has settled at the power limit.
PLAIN = "plain JAX"
KERNELS = operations.Cluster("kernel")

Caches = list[operations.ContiguousCache]
# (model, fixed arguments, donated state) -> (result, state)
Step = Callable[[llama.Llama, Any, Any], tuple[Array, Any]]


@dataclasses.dataclass(frozen=True)
class Contender:
    runs_on: operations.Cluster | operations.Plain = KERNELS
    state_dtype: Any = jnp.bfloat16
    weight_format: weight_formats.Format | None = None
    compiler_options: dict[str, Any] | None = None

    def own_form(self, fixed: Any) -> Any:
        """Of a workload's fixed arguments, which for a weight format begin with the weights."""
        if (weight_format := self.weight_format) is None:
            return fixed
        weights, *others = fixed
        layers = [
            layer | {name: weight_format.quantize(layer[name]) for name in weight_formats.MATRICES}
            for layer in weights["layers"]
        ]
        return weights | {"layers": layers}, *others

    def representable(self, fixed: Any) -> Any:
        """With weights that the format holds, so that all contenders run the same model."""
        is_quantized = lambda x: isinstance(x, jax_cluster.Quantized)
        real = lambda x: x.dequantize(jnp.bfloat16).T if is_quantized(x) else x
        return jax.tree.map(real, self.own_form(fixed), is_leaf=is_quantized)


def plain_contenders(**options: Any) -> dict[str, Contender]:
    """XLA picks between cuBLAS and its own products by timing each alone, which is not always best for the whole."""
    plain = operations.Plain("cudnn", **options)
    without_triton = Contender(plain, compiler_options={"xla_gpu_enable_triton_gemm": False})
    return {PLAIN: Contender(plain), f"{PLAIN}, cuBLAS only": without_triton}


@dataclasses.dataclass(frozen=True)
class Workload:
    label: str
    config: llama.Config
    step: Step
    make_arguments: Callable[[Any], tuple[Any, Any]]  # From the dtype of the state.
    contenders: dict[str, Contender]
    steps_per_turn: int = 2


def training() -> Workload:
    recipes: list[operations.Recipe] = ["float8_rows", "float8_blocks"]
    ours = {"ours": Contender()} | {f"ours {x}": Contender(operations.Cluster("kernel", x)) for x in recipes}
    return _training("Training step", dataclasses.replace(CONFIG, layers=8), plain_contenders() | ours)


def experts() -> Workload:
    """The peer's grouped product is tokamax's. `lax.ragged_dot` would need 64 GiB for one of them."""
    import tokamax
    from absl import flags

    flags.FLAGS(["benchmark"])
    peers = plain_contenders(ragged_dot=functools.partial(tokamax.ragged_dot, implementation="mosaic"))
    config = dataclasses.replace(llama.QWEN3_30B_A3B, layers=4)
    return _training("Training step of Qwen3-30B-A3B", config, peers | {"ours": Contender()})


def _training(title: str, config: llama.Config, contenders: dict[str, Contender]) -> Workload:
    """Gradient descent with a clipped norm, and no recomputation."""

    def step(model: llama.Llama, tokens: Array, weights: llama.Weights) -> tuple[Array, llama.Weights]:
        loss, gradients = jax.value_and_grad(model.loss)(weights, tokens)
        norm = jnp.sqrt(sum(jnp.sum(jnp.square(x.astype(jnp.float32))) for x in jax.tree.leaves(gradients)))
        rate = (1e-3 / jnp.maximum(norm, 1)).astype(jnp.bfloat16)
        return loss, jax.tree.map(lambda weight, gradient: weight - rate * gradient, weights, gradients)

    def make_arguments(dtype: Any) -> tuple[Array, llama.Weights]:
        return _tokens(2, TOKENS + 1), _weights(config, dtype)

    label = f"{title}, {config.layers} layers, 2 × {TOKENS} tokens"
    return Workload(label, config, step, make_arguments, contenders)


def prefill() -> Workload:
    def step(model: llama.Llama, fixed: Any, caches: Caches) -> tuple[Array, Caches]:
        return _on_own_cache(model, model.prefill, fixed, caches)

    def make_arguments(dtype: Any) -> tuple[Any, Caches]:
        lengths = jnp.array([TOKENS], jnp.int32)
        return (_weights(CONFIG), _tokens(1, TOKENS), lengths, _page_table(1)), _caches(1, dtype)

    label = f"Prefill, {CONFIG.layers} layers, {TOKENS} tokens"
    return Workload(label, CONFIG, step, make_arguments, plain_contenders() | {"ours": Contender()})


def generation(batch: int = 32) -> Workload:
    shortest = TOKENS // 16 if batch > 1 else TOKENS // 2

    def step(model: llama.Llama, fixed: Any, caches: Caches) -> tuple[Array, Caches]:
        return _on_own_cache(model, model.decode, fixed, caches)

    def make_arguments(dtype: Any) -> tuple[Any, Caches]:
        lengths = np.random.default_rng(0).permutation(np.linspace(shortest, TOKENS, batch).astype(np.int32))
        fixed = _weights(CONFIG), _tokens(batch, 1), jnp.asarray(lengths), _page_table(batch)
        return fixed, _caches(batch, dtype)

    small = Contender(state_dtype=jnp.float8_e4m3fn)
    ours = {"ours float8 cache": small}
    if batch < 32:  # There the weights are most of what a step reads.
        int4 = dataclasses.replace(small, weight_format=weight_formats.BY_NAME["int4"])
        ours = {"ours int4 weights and float8 cache": int4}
    spread = f"lengths {shortest} to {TOKENS}" if batch > 1 else f"length {shortest}"
    label = f"Generation step, {CONFIG.layers} layers, batch {batch}, {spread}"
    return Workload(
        label, CONFIG, step, make_arguments, plain_contenders() | {"ours": Contender()} | ours, 50
    )


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "training": training,
    "experts": experts,
    "prefill": prefill,
    "generation": generation,
    "generation-8": functools.partial(generation, 8),
    "generation-1": functools.partial(generation, 1),
}


def installed_workloads() -> list[str]:
    return [name for name in WORKLOADS if name != "experts" or importlib.util.find_spec("tokamax")]


def _on_own_cache(
    model: llama.Llama, method: Callable[..., tuple[Array, Any]], fixed: Any, caches: Caches
) -> tuple[Array, Caches]:
    """Plain JAX takes the buffers as they are. We see the same memory as pages, which copies nothing."""
    weights, tokens, lengths, page_table = fixed
    if isinstance(model.operations, operations.Plain):
        return method(weights, tokens, caches, lengths, None)
    shape = caches[0].k.shape
    pool = (-1, PAGE_SIZE, *shape[2:])
    paged = [jax_cluster.KVCache(k.reshape(pool), v.reshape(pool)) for k, v in caches]
    logits, paged = method(weights, tokens, paged, lengths, page_table)
    return logits, [operations.ContiguousCache(c.k.reshape(shape), c.v.reshape(shape)) for c in paged]


def _weights(config: llama.Config, dtype: Any = jnp.bfloat16) -> llama.Weights:
    return llama.random_weights(config, dtype, stacked=False)


def _tokens(*shape: int) -> Array:
    return jnp.asarray(np.random.default_rng(0).integers(CONFIG.vocabulary, size=shape, dtype=np.int32))


def _page_table(batch: int) -> Array:
    return jnp.asarray(np.arange(batch * TOKENS // PAGE_SIZE, dtype=np.int32).reshape(batch, -1))


def _caches(batch: int, dtype: Any) -> Caches:
    shape = (batch, TOKENS, CONFIG.kv_heads, CONFIG.head_dim)
    normal = jax.jit(lambda seed: jax.random.normal(jax.random.key(seed), shape).astype(dtype))
    return [operations.ContiguousCache(normal(2 * i), normal(2 * i + 1)) for i in range(CONFIG.layers)]


def lower(workload: Workload, name: str) -> jax.stages.Lowered:
    contender = workload.contenders[name]
    model = llama.Llama(workload.config, contender.runs_on)
    fixed, state = jax.eval_shape(functools.partial(workload.make_arguments, contender.state_dtype))
    step = jax.jit(functools.partial(workload.step, model), donate_argnums=1)
    return step.lower(jax.eval_shape(contender.own_form, fixed), state)


def compile_contenders(workload: Workload) -> dict[str, jax.stages.Compiled]:
    """Works from shapes alone, so it may run while another process times."""
    # One thread for the plain programs, since XLA times its candidates on the GPU while it compiles them.
    with concurrent.futures.ThreadPoolExecutor(1) as plain, concurrent.futures.ThreadPoolExecutor() as ours:
        jobs = {
            name: (plain if name.startswith(PLAIN) else ours).submit(
                lower(workload, name).compile, x.compiler_options
            )
            for name, x in workload.contenders.items()
        }
    return {name: job.result() for name, job in jobs.items()}


def peak_bytes(step: jax.stages.Compiled) -> int:
    """XLA plans all of a step's memory: its arguments, its results and one block for the temporaries."""
    memory: Any = step.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes


def record_memory(workload: Workload, steps: dict[str, jax.stages.Compiled]) -> None:
    peaks = {name: peak_bytes(step) for name, step in steps.items()}
    print(workload.label, peaks)
    results.record("model_memory", "A whole model's memory", workload.label, {}, peak_bytes=peaks)


class Runner:
    """Hands the donated state from each contender to the next."""

    def __init__(self, workload: Workload, steps: dict[str, jax.stages.Compiled]) -> None:
        self._contenders, self._steps = workload.contenders, steps
        fixed, self._state = workload.make_arguments(jnp.bfloat16)
        for contender in self._contenders.values():
            fixed = contender.representable(fixed)
        self._fixed = {name: self._contenders[name].own_form(fixed) for name in steps}

    def prepare(self, name: str) -> None:
        """Both types of cache do not fit at once, so the one is converted, an array at a time."""
        dtype = self._contenders[name].state_dtype

        def converted(old: Array) -> Array:
            if old.dtype == dtype:
                return old
            new = old.astype(dtype).block_until_ready()
            old.delete()
            return new

        self._state = jax.block_until_ready(jax.tree.map(converted, self._state))

    def run(self, name: str, steps: int = 1) -> Array:
        for _ in range(steps):
            result, self._state = self._steps[name](self._fixed[name], self._state)
        return jax.block_until_ready((result, self._state))[0]


def measure(workload: Workload, contenders: dict[str, jax.stages.Compiled]) -> None:
    with timer.exclusive_gpu():
        runner = Runner(workload, contenders)
        outputs = {}
        profiles: dict[str, dict[str, float]] = {}
        for name in contenders:
            runner.prepare(name)
            outputs[name] = np.asarray(runner.run(name))
            profiles |= timer.kernel_microseconds({name: (runner.run, (name,))}, calls=1)
        warm = time.perf_counter() + WARM_SECONDS
        while time.perf_counter() < warm:
            runner.run(name, workload.steps_per_turn)
        turns = collections.defaultdict(list)
        for turn in range(ROUNDS):
            for name in list(contenders)[:: -1 if turn % 2 == 0 else 1]:
                runner.prepare(name)
                runner.run(name)  # The first step with other buffers has to update its CUDA graph.
                start = time.perf_counter()
                runner.run(name, workload.steps_per_turn)
                turns[name].append((time.perf_counter() - start) / workload.steps_per_turn * 1e6)
        del runner

    expected = outputs[PLAIN]
    differences = {
        name: np.linalg.norm(x - expected) / np.linalg.norm(expected) for name, x in outputs.items()
    }
    for name in contenders:
        print(f"\n{name}: turns of {', '.join(f'{t / 1e3:.2f}' for t in turns[name])} ms")
        print(f"  the result differs from plain JAX's by {differences[name]:.1e} of its norm")
        _print_profile(profiles[name])
    # Rounding moves the logits by a few hundredths, and a wrong result by about their norm.
    if not all(difference < 0.5 for difference in differences.values()):
        raise RuntimeError(f"the contenders disagree: {differences}")
    results.record(
        "model",
        "A whole model",
        workload.label,
        {name: statistics.median(times) for name, times in turns.items()},
    )


def _print_profile(by_kernel: dict[str, float]) -> None:
    by_family: dict[str, float] = collections.defaultdict(float)
    for name, microseconds in by_kernel.items():
        by_family[re.sub(r"(?<=fusion)[_.]\d+$|(?<=dot)[_.\d]+$", "", name)] += microseconds
    total = sum(by_family.values())
    for name, microseconds in sorted(by_family.items(), key=lambda item: -item[1]):
        if microseconds > total / 2000:
            print(f"  {microseconds:10.0f} us {microseconds / total:6.1%}  {name[:110]}")
    print(f"  {total:10.0f} us in all, counting overlaps twice (a dependent launch waits in its kernel)")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="by default, all")
    for name in parser.parse_args().workloads or installed_workloads():
        workload = WORKLOADS[name]()
        steps = compile_contenders(workload)
        record_memory(workload, steps)
        measure(workload, steps)


if __name__ == "__main__":
    main()
