"""The real kernels on a CPU, with race detection, on a device so small that its blocks take several tiles."""

import jax
import numpy as np
import pytest

from tests.ops.matmul.cases import BF16, F16, F32, config
from tests.ops.ragged_dot.cases import EDGE_CASES, Case
from tests.ops.ragged_dot.test_values import check_a_wide_cotangent
from tests.support.interpreter import interpreted

pytestmark = pytest.mark.usefixtures("two_multiprocessors", "repeating_a_store_is_no_race")

CASES = [
    EDGE_CASES["every size"],
    EDGE_CASES["one of everything"],
    Case(336, 264, 128, (5, 0, 200, 77, 3), transposed=True, config=config(128, 256)),
    Case(200, 64, 520, (20, 150, 30), config=config(96, 64), gradients=False),  # Cut to each height.
    Case(194, 64, 64, (33, 64, 65, 32), config=config(96, 64), gradients=False),  # A height, or a row more.
    Case(99, 67, 77, (9, 20, 0, 47, 11), dtype=F16, part=(1, 3), bias=F32),
    Case(80, 136, 200, (47, 0, 30), config=config(24, 64, stages=2, cluster_n=2), bias=BF16, gradients=False),
    Case(16, 64, 64, (0, 0), gradients=False),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_exact(case):
    case.check(interpreted)


def test_vmap_gives_each_example_its_own_groups():
    cases = [Case(40, 16, 64, sizes) for sizes in [(7, 30), (21, 4)]]
    _, rhs = cases[0].arguments()[0].values()
    examples = [
        (x | {"rhs": rhs}, *rest) for x, *rest in (case.arguments(seed) for seed, case in enumerate(cases))
    ]
    x, *rest = jax.tree.map(lambda *arrays: np.stack(arrays), *examples)
    mapped = jax.vmap(cases[0].function(), ({"lhs": 0, "rhs": None}, 0, None, 0))
    results = interpreted(mapped)(x | {"rhs": rhs}, *rest)
    for index, (case, arguments) in enumerate(zip(cases, examples, strict=True)):
        case.assert_right(arguments, jax.tree.map(lambda y: y[index], results))


def test_a_float32_cotangent_of_float16_operands():
    check_a_wide_cotangent(interpreted, "kernel")
