"""`benchmarks.quality`, and its page of the manual."""

import json

import numpy as np
import pytest

from benchmarks import quality, quality_report
from tests.examples.test_checkpoint import SETTINGS, random_tensors, save


def test_the_figures_are_the_result_files():
    content = quality_report.page(json.loads(quality_report.RESULTS.read_text()))
    assert quality_report.PAGE.read_text() == content, "run python -m benchmarks.quality_report"
    assert "| `mxfp4` |" in content and "| `float8_blocks` |" in content


def test_no_token_is_predicted_twice():
    windows = quality.windows(np.arange(44), 10, 4)
    assert sorted(windows[:, 1:].flat) == list(range(1, 41)) and (np.diff(windows) == 1).all()
    with pytest.raises(ValueError, match="has 10 windows of 4 tokens, and 11 are needed"):
        quality.windows(np.arange(44), 11, 4)


@pytest.mark.slow
def test_every_format_and_recipe_gives_losses_of_its_own(tmp_path):
    save(tmp_path, SETTINGS, random_tensors())
    sizes = ["--windows", "2", "--window-length", "16", "--steps", "2", "--length", "16"]
    quality.main(["--model", str(tmp_path), "--output", str(tmp_path / "results.json"), *sizes])
    results = json.loads((tmp_path / "results.json").read_text())
    for name, count in [("perplexity", 7), ("training", 5)]:
        losses = np.array([row["losses"] for row in results[name]["rows"].values()])
        assert np.unique(losses, axis=0).shape == (count, 2) and np.isfinite(losses).all()
