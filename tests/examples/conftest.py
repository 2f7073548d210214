import json
import pathlib
import sys

import jax
import pytest

# The examples are scripts that import their neighbours.
sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "examples"))


@pytest.fixture
def tiny(tmp_path):
    sizes = {"vocab_size": 128, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"num_attention_heads": 2}))
    return ["--model", str(tmp_path), "--random-weights", "--implementation", "xla"]


@pytest.fixture
def exact_float32():
    """A GPU multiplies float32 in fewer bits by default."""
    with jax.default_matmul_precision("highest"):
        yield
