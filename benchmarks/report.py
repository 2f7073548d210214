"""Writes the result files into docs/benchmarks.md, the README and their plots: `python -m benchmarks.report`."""

import contextlib
import json
import pathlib
import re
import statistics
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROOT = pathlib.Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
OPERATIONS = (
    "attention",
    "model_shapes",
    "functions",
    "matmul",
    "experts",
    "loss",
    "low_precision",
    "decode",
    "serving",
    "model",
    "model_memory",
    "im2col",
    "transforms",
)
# Shown beside ours, but no rival for the same work.
NOT_PEERS = re.compile(r"ours|.* ceiling|cuDNN contiguous|XLA, float32 accumulation")
RANDOM_SHAPES, MODEL, MEMORY = "Products of random shapes", "A whole model", "A whole model's memory"
FASTER, SLOWER, NARROW = "#1f77b4", "#d62728", "#9ecae1"
FORMATS = {  # Of our contenders among the whole models.
    "ours": "bfloat16",
    "ours float8_rows": "float8 by rows",
    "ours float8_blocks": "float8 by blocks",
    "ours float8 cache": "float8 cache",
    "ours int4 weights and float8 cache": "int4 weights, float8 cache",
}
HEADLINES = {  # Table: its name in the README, and the peers.
    "Attention, forward": ("Attention, forward", "cuDNN, FlashAttention-3, tokamax"),
    "Attention, forward and backward": (
        "Attention, forward and backward",
        "cuDNN, FlashAttention-3, tokamax",
    ),
    "Attention on models' shapes": ("Attention, short, padded or odd", "cuDNN, FlashAttention-3"),
    "Attention with functions": ("Attention with your own functions", "FlexAttention"),
    "Attention with dropout": ("Attention with dropout", "cuDNN"),
    "Decode, beside the peers": ("Paged decode", "cuDNN, FlashAttention-3"),
    "Prompts on a paged cache": ("Prompts on a paged cache", "FlashAttention-3"),
    "Mixed batches": ("Mixed serving batches", "FlashAttention-3"),
    "Block-scaled float8 products": ("Block-scaled float8 products", "cuBLAS"),
    "16-bit products": ("Matmul, transformer shapes", "XLA with cuBLAS"),
    RANDOM_SHAPES: ("Matmul, random shapes", "XLA with cuBLAS"),
    "Fused products": ("Matmul with fused epilogues", "XLA with cuBLAS, tokamax"),
    "Grouped products, forward": ("Grouped products, forward", "CUTLASS, tokamax, `lax.ragged_dot`"),
    "Grouped products, forward and backward": (
        "Grouped products, forward and backward",
        "CUTLASS, tokamax, `lax.ragged_dot`",
    ),
    "The loss, with both gradients": ("The loss, with both gradients", "XLA with cuBLAS, Liger, tokamax"),
    "Each token's loss, with both gradients": ("Each token's loss, with both gradients", "XLA with cuBLAS"),
}


class Table(NamedTuple):
    title: str
    rows: dict[str, dict[str, Any]]

    @property
    def speedups(self) -> list[float]:
        return [ratio for row in self.rows.values() if (ratio := speedup(row))]


def speedup(row: dict[str, Any]) -> float | None:
    times = row["microseconds"]
    peers = [time for name, time in times.items() if not NOT_PEERS.match(name)]
    return min(peers) / times["ours"] if peers else None


def tables(results: dict[str, Any]) -> list[Table]:
    """Processes record rows in any order, so they are sorted by their labels' numbers."""
    by_title: dict[str, Table] = {}
    natural = lambda item: [
        (len(part), part) if part.isdigit() else (0, part) for part in re.split(r"(\d+)", item[0])
    ]
    for operation in (name for name in OPERATIONS if name in results):
        rows = sorted(results[operation]["rows"].items(), key=natural)
        for label, row in sorted(
            rows, key=lambda item: (item[1]["table"] not in HEADLINES, item[1]["table"])
        ):
            by_title.setdefault(row["table"], Table(row["table"], {})).rows[label] = row
    return list(by_title.values())


def cells(row: dict[str, Any]) -> dict[str, str]:
    times = row["microseconds"]
    found = {f"{name}, µs": f"{time:.1f}" if time < 1000 else f"{time:.0f}" for name, time in times.items()}
    if "flops" in row:
        found["ours, TFLOP/s"] = f"{row['flops'] / times['ours'] / 1e6:.0f}"
    if "bytes" in row:
        found["ours, TB/s"] = f"{row['bytes'] / times['ours'] / 1e6:.2f}"
    if "temporary_bytes" in row:
        found["Temporaries, MiB"] = f"{row['temporary_bytes'] / 2**20:.0f}"
    if "compile_seconds" in row:
        found["First compile, s"] = f"{row['compile_seconds']:.1f}"
    for name, size in row.get("temporaries", {}).items():
        if not name.endswith(" ceiling"):
            found[f"{name}, temporary GiB"] = f"{size / 2**30:.2f}"
    for name, size in row.get("peak_bytes", {}).items():
        found[f"{name}, peak GiB"] = f"{size / 2**30:.1f}"
    for name, time in times.items():
        if name.endswith(" ceiling"):
            found[f"Share of the {name}"] = f"{time / times['ours']:.1%}"
        elif name == "ours without the option":
            found["Time, relative"] = f"{times['ours'] / time:.3f}"
    if ratio := speedup(row):
        found["Speed-up"] = f"{ratio:.3f}"
    return found


def markdown(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def section(table: Table) -> str:
    rows = {label: cells(row) for label, row in table.rows.items()}
    columns = sorted(
        dict.fromkeys(name for row in rows.values() for name in row),
        key=lambda name: ("µs" not in name, "temporary" not in name),
    )
    lines = [[label, *(row.get(name, "") for name in columns)] for label, row in rows.items()]
    text = f"### {table.title}\n\n{markdown(['', *columns], lines)}"
    if len(ratios := table.speedups) > 2:
        mean = statistics.geometric_mean(ratios)
        text += f"\n\nGeometric mean of the speed-ups: {mean:.3f}. Least: {min(ratios):.3f}."
    return text


def random_shapes(table: Table, results: dict[str, Any]) -> str:
    """A line and a plot, since there are too many rows to read."""
    ratios = table.speedups
    return (
        f"### {table.title}\n\n"
        f"On the {card(results)}, the geometric mean of the speed-ups over {len(ratios)} random shapes is "
        f"{statistics.geometric_mean(ratios):.3f}. They range from {min(ratios):.3f} to {max(ratios):.3f}, and "
        f"{sum(ratio < 1 for ratio in ratios)} are below 1. "
        f"[The result file](../benchmarks/results/{file_stem(results)}.json) has every shape.\n\n"
        f"![The speed-up of each random shape, against its running time]({random_shapes_path(results).name})"
    )


def random_shapes_path(results: dict[str, Any]) -> pathlib.Path:
    return ROOT / f"docs/random-shapes-{file_stem(results)}.svg"


def headline_tables(results: dict[str, Any]) -> list[Table]:
    by_title = {table.title: table for table in tables(results)}
    return [by_title[title] for title in HEADLINES if title in by_title]


def card(results: dict[str, Any]) -> str:
    return next(iter(results.values()))["environment"]["card"]


def file_stem(results: dict[str, Any]) -> str:
    """As `benchmarks.results` names a card's file."""
    return re.sub(r"\W+", "-", card(results)).lower()


def all_figures(results: dict[str, Any]) -> str:
    runs = sorted(
        {f"jax {part['environment']['jax']}, {part['environment']['date']}" for part in results.values()}
    )
    sections = [
        random_shapes(table, results) if table.title == RANDOM_SHAPES else section(table)
        for table in tables(results)
    ]
    return "\n\n".join([f"## {card(results)}", f"Measured with {'; '.join(runs)}.", *sections])


def headline(results: dict[str, Any]) -> str:
    lines = [
        [
            *HEADLINES[table.title],
            str(len(table.speedups)),
            f"{statistics.geometric_mean(table.speedups):.2f}",
            f"{min(table.speedups):.2f} to {max(table.speedups):.2f}",
        ]
        for table in headline_tables(results)
    ]
    header = [f"On an {card(results)}", "Against the fastest of", "Shapes", "Speed-up", "Range"]
    return markdown(header, lines)


class Gain(NamedTuple):
    """Of one of our contenders in a whole model, beside the least time and the least memory on plain JAX."""

    workload: str
    format: str
    microseconds: tuple[float, float]  # Ours, and theirs.
    peak_bytes: tuple[int, int]

    @property
    def speedup(self) -> float:
        return self.microseconds[1] / self.microseconds[0]


def gains(results: dict[str, Any]) -> list[Gain]:
    rows = {table.title: table.rows for table in tables(results)}
    found = []
    for label, row in sorted(rows.get(MODEL, {}).items(), key=lambda item: item[0][0], reverse=True):
        times, peaks = row["microseconds"], rows[MEMORY][label]["peak_bytes"]
        time, peak = (min(x for name, x in each.items() if name not in FORMATS) for each in (times, peaks))
        found += [
            Gain(label, text, (times[name], time), (peaks[name], peak))
            for name, text in FORMATS.items()
            if name in times
        ]
    return found


def whole_models(results: dict[str, Any]) -> str:
    lines = [
        [
            gain.workload if gain.format == FORMATS["ours"] else "",
            gain.format,
            " / ".join(f"{time / 1e3:.{2 if time < 1e5 else 0}f}" for time in gain.microseconds),
            f"{gain.speedup:.2f}",
            " / ".join(f"{size / 2**30:.1f}" for size in gain.peak_bytes),
        ]
        for gain in gains(results)
    ]
    header = [f"On an {card(results)}", "Ours in", "Ours / plain JAX, ms", "Speed-up", "Peak GiB"]
    return markdown(header, lines)


@contextlib.contextmanager
def plotted(path: pathlib.Path, height: float = 3.4) -> Iterator["Axes"]:
    """Axes to draw on. The same figures give the same file."""
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(8, height), layout="constrained")
    axes = figure.subplots()
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    yield axes
    with matplotlib.rc_context({"svg.hashsalt": "0", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def colors(table: Table) -> list[str]:
    return [FASTER if ratio >= 1 else SLOWER for ratio in table.speedups]


def plot(results: dict[str, Any], path: pathlib.Path) -> None:
    shown = headline_tables(results)[::-1]
    with plotted(path) as axes:
        axes.axvline(1, color="0.3", linewidth=1)
        for y, table in enumerate(shown):
            axes.scatter(table.speedups, [y] * len(table.speedups), c=colors(table), alpha=0.6, linewidths=0)
        axes.set_xscale("log")
        axes.set_xticks([0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3])
        axes.set_xticks([], minor=True)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.set_yticks(range(len(shown)), [HEADLINES[table.title][0] for table in shown])
        axes.set_xlabel(f"Speed-up over the fastest peer, one dot per shape ({card(results)})")
        axes.grid(axis="x", color="0.9")


def plot_whole_models(results: dict[str, Any], path: pathlib.Path) -> None:
    shown = gains(results)[::-1]
    with plotted(path) as axes:
        shades = [FASTER if gain.format == FORMATS["ours"] else NARROW for gain in shown]
        bars = axes.barh(range(len(shown)), [gain.speedup for gain in shown], color=shades)
        axes.bar_label(bars, [f"{gain.speedup:.2f}×, {gain.format}" for gain in shown], padding=3)
        names = [re.sub(r", (\d+ layers|lengths? .*|[\d ×]+ tokens)", "", gain.workload) for gain in shown]
        axes.set_yticks(range(len(shown)), names)
        axes.axvline(1, color="0.3", linewidth=1)
        axes.set_xlim(0, 1.75 * max(gain.speedup for gain in shown))
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.set_xlabel(f"Speed-up over plain JAX in bfloat16 ({card(results)})")


def plot_random_shapes(table: Table, results: dict[str, Any], path: pathlib.Path) -> None:
    times = [row["microseconds"]["ours"] for row in table.rows.values()]
    with plotted(path) as axes:
        axes.axhline(1, color="0.3", linewidth=1)
        axes.scatter(times, table.speedups, c=colors(table), alpha=0.6, linewidths=0)
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:.2f}×")
        axes.set_xlabel(f"Our time in µs, one dot per shape ({card(results)})")
        axes.set_ylabel("Speed-up over XLA and cuBLAS")
        axes.grid(color="0.9")


def load() -> list[dict[str, Any]]:
    """Each card's results, the most complete first."""
    cards = [json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))]
    return sorted(cards, key=lambda results: -len(tables(results)))


def pages() -> dict[pathlib.Path, str]:
    """Each page, with its generated part brought up to date."""
    cards = load()
    parts = {
        "README.md": "\n\n".join([*map(whole_models, filter(gains, cards)), *map(headline, cards)]),
        "docs/benchmarks.md": "\n\n".join(map(all_figures, cards)),
    }
    marked = re.compile(r"(?s)(?<=<!-- begin benchmarks.report -->\n).*(?=<!-- end -->)")
    return {
        ROOT / name: marked.sub(lambda _: f"\n{part}\n\n", (ROOT / name).read_text())
        for name, part in parts.items()
    }


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content)
    plot(load()[0], ROOT / "docs/speedups.svg")
    plot_whole_models(max(load(), key=lambda results: len(gains(results))), ROOT / "docs/whole-models.svg")
    for results in load():
        for table in tables(results):
            if table.title == RANDOM_SHAPES:
                plot_random_shapes(table, results, random_shapes_path(results))
