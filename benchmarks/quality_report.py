"""Writes the results of `benchmarks.quality` into the manual.

python -m benchmarks.quality_report
"""

import json
import pathlib
import re
from typing import Any

import numpy as np

from benchmarks import report

ROOT = pathlib.Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results/quality/smollm2.json"  # The folder above has one file for each card.
PAGE, PLOT = ROOT / "docs/low-precision-quality.md", ROOT / "docs/low-precision-losses.svg"
BASELINE, UNTRAINED = "bfloat16", "untrained"

Section = dict[str, Any]


def perplexity_table(section: Section) -> list[str]:
    baseline = np.array(section["rows"][BASELINE]["losses"])
    lines = [
        f"{len(baseline)} windows of {section['length']} tokens. {_environment(section)}",
        "",
        "| Weights | Model's size, MB | Perplexity | Change | Loss minus bfloat16's, ± standard error |",
        "|---|--:|--:|--:|--:|",
    ]
    for name, row in section["rows"].items():
        gaps = row["losses"] - baseline
        change = (
            f"{np.expm1(gaps.mean()):+.2%} | {gaps.mean():+.4f} ± {gaps.std(ddof=1) / len(gaps) ** 0.5:.4f}"
        )
        figures = f"{row['bytes'] / 1e6:.0f} | {np.exp(np.mean(row['losses'])):.2f}"
        lines.append(f"| `{name}` | {figures} | {'|' if name == BASELINE else change} |")
    return lines


def training_table(section: Section) -> list[str]:
    baseline = np.array(section["rows"][BASELINE]["losses"])
    lines = [
        f"{len(baseline)} steps of {section['batch']} × {section['length']} tokens, at a learning rate of "
        f"{section['rate']:g}. {_environment(section)}",
        "",
        "| Run | First loss | Mean loss | Mean of the last 10 | Mean gap to bfloat16 | Largest gap in a step |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, row in section["rows"].items():
        losses = np.array(row["losses"])
        gaps = f"{np.mean(losses - baseline):+.4f} | {max(losses - baseline, key=abs):+.4f}"
        figures = f"{losses[0]:.4f} | {losses.mean():.4f} | {losses[-10:].mean():.4f}"
        lines.append(f"| `{name}` | {figures} | {'|' if name == BASELINE else gaps} |")
    return lines


def _environment(section: Section) -> str:
    return (
        "Device: {device}, with JAX {jax}. The text is Python {python}'s: {text_tokens:,} tokens, "
        "with a SHA-256 that starts `{text_sha256:.12}`."
    ).format(**section["environment"])


def page(results: dict[str, Section]) -> str:
    """The manual's page, with its tables brought up to date."""
    content = PAGE.read_text()
    for name, table in [("perplexity", perplexity_table), ("training", training_table)]:
        marked = rf"(?s)(?<=<!-- begin {name} -->\n).*?(?=<!-- end -->)"
        content = re.sub(marked, "\n" + "\n".join(table(results[name])) + "\n\n", content, count=1)
    return content


def plot(section: Section, path: pathlib.Path) -> None:
    with report.plotted(path) as axes:
        for index, (name, row) in enumerate(section["rows"].items()):
            # The curves overlap, so each is thinner than the one beneath it.
            style = (
                {"color": "grey", "linestyle": ":"} if name == UNTRAINED else {"linewidth": 4 * 0.6**index}
            )
            axes.plot(np.arange(len(row["losses"])) + 1, row["losses"], label=name, **style)
        axes.set(xlabel="Step", ylabel="Loss on a new batch, nats a token")
        axes.legend(frameon=False, ncols=len(section["rows"]), loc="lower center", bbox_to_anchor=(0.5, 1))


if __name__ == "__main__":
    results = json.loads(RESULTS.read_text())
    PAGE.write_text(page(results))
    plot(results["training"], PLOT)
