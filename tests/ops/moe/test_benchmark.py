"""The benchmark's contenders compute the same thing."""

import numpy as np
import pytest

from benchmarks import experts
from tests.runtime.transforms.helpers import assert_alike


@pytest.mark.usefixtures("kernels_run_as_their_definitions")
def test_the_layer_and_its_composed_form():
    ours, composed = (run(*arguments) for run, arguments in experts.layer(16, 32, 16, 4, 2, True).values())
    assert_alike(ours, composed, roundings=4)


def test_skewed_sizes():
    sizes = experts.skewed_sizes(1000, 8)
    assert (sizes.sum(), sizes.max(), np.count_nonzero(sizes)) == (1000, 500, 4)
