"""The benchmark's contenders compute the same thing."""

import pytest

from benchmarks import loss
from tests.runtime.transforms.helpers import assert_alike


@pytest.mark.usefixtures("kernels_run_as_their_definitions")
def test_ours_and_xla():
    row = loss.Row(40, 16, "none", tokens=9, is_embedding=True)
    assert_alike(*(run(*arguments) for run, arguments in loss.contenders(row).values()), roundings=4)
