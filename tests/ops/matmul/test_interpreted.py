"""The real kernel on a CPU, with race detection, on a device so small that its blocks take several tiles."""

import pytest

from jax_cluster._ops.matmul.kernel import cost
from tests.ops.matmul import mlp_cases
from tests.ops.matmul.cases import BF16, E4M3, E5M2, F16, F32, Case, check_gradients, config
from tests.support.interpreter import interpreted

pytestmark = pytest.mark.usefixtures("two_multiprocessors", "repeating_a_store_is_no_race")

CASES = [
    Case(1, 72, 136),
    Case(512, 136, 648, config=config(256, 128), extras="residual"),
    Case(300, 72, 72, config=config(296, 64)),
    Case(150, 264, 200, config=config(80, 128, stages=2, cluster_n=2)),
    Case(70, 136, 136, config=config(16, 64, stages=2, cluster_m=2, cluster_n=2)),
    Case(128, 136, 520, config=config(8, 192, cluster_m=2), dtypes=(F16, F16), out=F16),
    Case(45, 67, 77, "nt", config(48, 64), out=F32, extras="scalar bias relu"),
    Case(136, 72, 70, "tn", config(128, 64, cluster_n=2)),
    Case(192, 72, 72, "tt", config(128, 128)),
    Case(100, 264, 64, config=config(72, 256), extras="rows columns bias relu residual"),
    Case(80, 136, 128, config=config(72, 64), extras="residual32"),
    Case(24, 72, 64, batches=((2, 1), (1, 2)), extras="rows columns"),
    Case(20, 72, 64, batches=((3,), ()), extras="scalar residual"),
    Case(40, 264, 272, "nt", config(40, 256), (E4M3, E5M2), BF16, extras="rows columns"),
    Case(40, 72, 300, "nn", config(16, 64), (E4M3, E4M3), BF16, extras="scalar fast"),
    Case(72, 264, 136, config=config(40, 128), extras="gated bias relu"),
    Case(24, 136, 136, config=config(24, 128), dtypes=(E4M3, E4M3), extras="gated"),
    Case(24, 1, 72, extras="rows scalar bias residual"),
    Case(16, 72, 320, config=config(16, 64, split_k=3), batches=((2,), (2,)), extras="bias residual"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_exact(case):
    case.check(interpreted)


GRADIENT_CASES = [
    Case(20, 72, 40, "nn", batches=((2,), ()), extras="rows columns bias relu residual"),
    Case(24, 40, 70, "tt", dtypes=(F16, F16), out=F32, extras="scalar"),
    Case(16, 40, 24, "nt", batches=((2, 1), (1, 2))),
    Case(20, 72, 24, extras="gated bias relu"),
    Case(10, 72, 24, dtypes=(F16, F16), out=F32, batches=((2,), ()), extras="gated relu"),
    Case(16, 64, 32, "nt", dtypes=(E4M3, E4M3), extras="scalar bias"),
]


@pytest.mark.parametrize("case", GRADIENT_CASES, ids=str)
def test_gradients(case):
    check_gradients(case, interpreted)


def test_gated_mlps_results_spare_the_operands_of_later_pieces(monkeypatch):
    """They share buffers. With so short a K no result waits in registers, so stores come between the reads."""
    monkeypatch.setattr(cost, "ranked", lambda *_: [config(128, 64)])
    mlp_cases.Case((128,), 64, 64, frozen=("w_gate", "w_up", "w_down")).check(interpreted)
