import pathlib
import sys

import jax
import pytest

# The examples are scripts that import their neighbours.
sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "examples"))


@pytest.fixture
def exact_float32():
    """A GPU multiplies float32 in fewer bits by default."""
    with jax.default_matmul_precision("highest"):
        yield
