"""The serving benchmark's contenders compute the same thing."""

import numpy as np
import pytest

from benchmarks import serving
from tests.runtime.transforms.helpers import assert_alike


@pytest.mark.usefixtures("kernels_run_as_their_definitions")
def test_a_packed_batch_and_its_parts():
    batch = serving.Sequences(1, 5, 64), serving.Sequences(2, 1, 32)
    found = serving.contenders(serving.Row(batch, heads=2, kv_heads=1))
    (packed, parts, _) = (run(*arguments) for name, (run, arguments) in found.items() if "FA3" not in name)
    assert_alike(packed, np.concatenate([np.reshape(x, (-1, 2, 128)) for x in parts]), roundings=2)
