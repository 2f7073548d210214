"""The benchmark's contenders compute the same thing."""

import pytest

from benchmarks import low_precision
from tests.runtime.transforms.helpers import assert_alike


@pytest.mark.usefixtures("kernels_run_as_their_definitions")
@pytest.mark.parametrize(
    ("name", "depth_is_last"), [("int8 by column", False), ("int4 in groups of 128", True)]
)
def test_ours_and_xla(name, depth_is_last):
    found, _ = low_precision.weights(name, 3, depth_is_last, shape=(32, 256))
    assert_alike(*(run(*arguments) for run, arguments in (found["ours"], found["XLA"])), roundings=4)
