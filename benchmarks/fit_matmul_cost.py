"""Fits the constants of matmul's cost model, `Rates` in `jax_cluster/_ops/matmul/kernel/rates.py`.

python -m benchmarks.fit_matmul_cost measure timings.jsonl    # On a Hopper. Adds to the file.
python -m benchmarks.fit_matmul_cost fit timings.jsonl        # Anywhere.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import functools
import json
import multiprocessing
import os
import pathlib
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the GPU.

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jax_cluster
from benchmarks import timer
from jax_cluster import DeviceInfo, MatmulConfig
from jax_cluster._ops.matmul.kernel import cost
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.problem import Problem
from jax_cluster._ops.matmul.kernel.rates import Rates, rates_for
from jax_cluster._runtime import hardware

KINDS = ("a @ b", "a @ b", "a @ b", "a @ b.T", "a.T @ b", "gated", "float8", "fast float8")
_NOISE = 0.03  # Of a timing's logarithm. Errors far beyond it count as outliers.
_PULL = 0.02  # Towards today's constants, which decides those that the timings say little about.
_SHARED_ERROR = 0.3
_UNKNOWN = 0.1  # Where the fit starts for a constant that is 0 today.
# The same on both cards, and too fine for random shapes to show.
_OF_THE_SM = [
    "cycles_per_us",
    "power",
    "promotion",
    "wgmma_rows",
    "row_energy",
    "column_energy",
    "multicast",
    "short_ring",
    "further_span",
]
_MEASURED_DIRECTLY = ["saturating_share"]
_SLOWEST_CANDIDATE = 2  # By the model, as a multiple of the best. It need not rank slower ones.


class Product(NamedTuple):
    kind: str
    m: int
    n: int
    k: int

    @property
    def problem(self) -> Problem:
        return Problem(
            m=self.m,
            n=self.n,
            k=self.k,
            itemsize=1 if "float8" in self.kind else 2,
            transpose_a=self.kind == "a.T @ b",
            transpose_b=self.kind == "a @ b.T" or "float8" in self.kind,
            branches=2 if self.kind == "gated" else 1,
            promotes=self.kind == "float8",
            result_dtypes=(jnp.dtype(jnp.bfloat16),),
        )

    def operands(self) -> list[jax.Array]:
        problem = self.problem
        a = (self.k, self.m) if problem.transpose_a else (self.m, self.k)
        b = (self.n, self.k) if problem.transpose_b else (self.k, self.n)
        dtype = jnp.float8_e4m3fn if problem.itemsize == 1 else jnp.bfloat16
        return [timer.normal(seed, shape, dtype) for seed, shape in enumerate([a, *[b] * problem.branches])]

    def function(self, config: MatmulConfig) -> Callable[..., jax.Array]:
        if self.kind == "gated":
            return functools.partial(jax_cluster.gated_matmul, config=config, implementation="kernel")
        return functools.partial(
            jax_cluster.matmul,
            transpose_a=self.problem.transpose_a,
            transpose_b=self.problem.transpose_b,
            fast_accumulation=self.kind == "fast float8",
            config=config,
            implementation="kernel",
        )


class Timing(NamedTuple):
    plan: Plan
    microseconds: float


def random_product(seed: int) -> Product:
    """A quarter have few rows, as in generation. A third have rows that start on cache lines."""
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    unit = int(rng.choice([16 if "float8" in kind else 8, 16, 128]))
    m, n, k = (unit * max(1, round(2**exponent / unit)) for exponent in rng.uniform(8, 14, 3).tolist())
    return Product(kind, 8 * int(rng.integers(1, 17)) if rng.random() < 0.25 else m, n, k)


def configs_to_time(product: Product, device: DeviceInfo, count: int) -> list[MatmulConfig]:
    """The model's favourites, whose order matters most, and as many others at random."""
    ranked = cost.candidates(product.problem, device)
    times = [cost.microseconds(Plan(product.problem, config, device)) for config in ranked]
    plausible = sum(time <= _SLOWEST_CANDIDATE * times[0] for time in times)
    favourites = min(plausible, (count + 1) // 2)
    others = np.random.default_rng(product[1:]).permutation(np.arange(favourites, plausible))
    return [ranked[i] for i in (*range(favourites), *others[: count - favourites])]


def measure(product: Product, configs: int) -> str:
    """One line of the file."""
    device, operands = hardware.target_device(), product.operands()
    chosen = configs_to_time(product, device, configs)
    contenders = {str(i): timer.compiled(product.function(x), *operands) for i, x in enumerate(chosen)}
    times = timer.microseconds(contenders, rounds=3)
    timings = [[dataclasses.asdict(config), times[str(i)]] for i, config in enumerate(chosen)]
    return json.dumps({"device": dataclasses.asdict(device), "product": product, "timings": timings})


def read(file: pathlib.Path) -> list[list[Timing]]:
    """The timings of each product."""
    by_product = collections.defaultdict(list)
    for record in map(json.loads, file.read_text().splitlines()):
        device = DeviceInfo(
            **{k: tuple(x) if isinstance(x, list) else x for k, x in record["device"].items()}
        )
        product = Product(*record["product"])
        for config, time in record["timings"]:
            by_product[product, device].append(
                Timing(Plan(product.problem, MatmulConfig(**config), device), time)
            )
    return list(by_product.values())


def errors(products: Sequence[Sequence[Timing]], rates: Rates) -> np.ndarray:
    return np.log([cost.microseconds(plan, rates) / time for timings in products for plan, time in timings])


def ranking_errors(products: Sequence[Sequence[Timing]], rates: Rates) -> np.ndarray:
    """An error that all of a product's configs share hardly matters, and nor does that of a slow config."""
    found = []
    for timings in products:
        times, own = np.array([x.microseconds for x in timings]), errors([timings], rates)
        weights = (times.min() / times) ** 3
        shared = np.average(own, weights=weights)
        found += [*(np.sqrt(weights) * (own - shared)), _SHARED_ERROR * shared]
    return np.array(found)


def todays_rates(products: Sequence[Sequence[Timing]]) -> Rates:
    return rates_for(products[0][0].plan.device)


def fit(products: Sequence[Sequence[Timing]]) -> Rates:
    """Least squares on the logarithms of the times and of the constants, which so stay positive."""
    today = todays_rates(products)
    fixed = _OF_THE_SM + _MEASURED_DIRECTLY
    free = {name: x or _UNKNOWN for name, x in dataclasses.asdict(today).items() if name not in fixed}

    def rates(changes: np.ndarray) -> Rates:
        return dataclasses.replace(
            today, **{k: x * np.exp(y) for (k, x), y in zip(free.items(), changes, strict=True)}
        )

    solution = scipy.optimize.least_squares(
        lambda changes: np.concatenate([ranking_errors(products, rates(changes)), _PULL * changes]),
        np.zeros(len(free)),
        bounds=(-3, 3),
        loss="soft_l1",
        f_scale=_NOISE,
        ftol=1e-4,
    )
    return rates(solution.x)


def regrets(products: Sequence[Sequence[Timing]], rates: Rates) -> list[float]:
    """For each product, the time of the config that the model picks, over that of the fastest."""
    return [
        min(timings, key=lambda x: cost.microseconds(x.plan, rates)).microseconds
        / min(x.microseconds for x in timings)
        for timings in products
    ]


def report(products: Sequence[Sequence[Timing]]) -> None:
    """A fit is judged on products that it has not seen, since so many constants can flatter a few hundred timings."""
    held_out, rest = products[::3], [x for i, x in enumerate(products) if i % 3]
    today, fitted = todays_rates(products), fit(products)
    for name, value in dataclasses.asdict(fitted).items():
        print(f"    {name}: float = {value:.4g}  # Today {getattr(today, name):.4g}")
    print(f"\n{'':44}{'rms error':>10}{'mean loss':>11}{'worst loss':>12}")
    for label, rates, judged in (
        (f"Today's, on all {len(products)} products", today, products),
        ("These, on the same", fitted, products),
        (f"Today's, on {len(held_out)} of them", today, held_out),
        ("A fit to the others, on the same", fit(rest), held_out),
    ):
        losses, error = regrets(judged, rates), np.sqrt(np.mean(errors(judged, rates) ** 2))
        print(f"{label:44}{error:10.1%}{statistics.geometric_mean(losses) - 1:11.1%}{max(losses) - 1:12.1%}")
    print("A loss is how much slower the chosen config is than the fastest one timed.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["measure", "fit"])
    parser.add_argument("file", type=pathlib.Path, help="of timings, with a line for each product")
    parser.add_argument("--products", type=int, default=64, help="to measure")
    parser.add_argument("--configs", type=int, default=10, help="of each product")
    parser.add_argument("--seed", type=int, default=0, help="of the first product; the others count up")
    parser.add_argument("--processes", type=int, default=4, help="that compile side by side")
    args = parser.parse_args(arguments)
    if args.action == "fit":
        try:
            products = read(args.file)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"cannot read timings from {args.file}: {error!r}")
        if len(products) < 2:
            parser.error(f"a fit needs at least two products, and {args.file} has {len(products)}")
        if len({rates_for(timings[0].plan.device) for timings in products}) > 1:
            parser.error(f"{args.file} has timings of cards with different constants; keep a file for each")
        return report(products)
    if "wgmma" not in (device := jax_cluster.device_info()).features:
        parser.error(f"measuring needs a Hopper GPU, and the device is {device.name}")
    chosen = map(random_product, range(args.seed, args.seed + args.products))
    with (
        concurrent.futures.ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool,
        args.file.open("a") as file,
    ):
        for line in pool.map(functools.partial(measure, configs=args.configs), chosen):
            print(line, file=file, flush=True)


if __name__ == "__main__":
    main()
