"""`gated_mlp`: on XLA, interpreted, compiled and on a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import gated_matmul, gated_mlp, matmul, quantize
from jax_cluster._ops.matmul.kernel import cost
from tests.ops.matmul.cases import F16, assert_same, config, integers
from tests.ops.matmul.mlp_cases import Case
from tests.ops.matmul.test_compiled import of, with_gradients
from tests.support.compiled import compiled_with_reports
from tests.support.interpreter import interpreted
from tests.support.marks import with_slow

CASES = {
    "plain": Case(),
    "transposed": Case((333,), 72, 1001, 40, "gelu", residual=False, transposed=True),
    "saturated": Case(spread=30),
    "only x": Case(frozen=("w_gate", "w_up", "w_down")),
    "only the last weight": Case(frozen=("x", "w_gate", "w_up")),
    "float16": Case(dtype=F16),
}
# With all of both branches in shared memory, with a part of them in registers, and in two kernels.
TILES = {"staged": config(40, 128), "early": config(192, 128), "split": config(64, 64, split_k=2)}


@pytest.mark.parametrize("name", with_slow(CASES, "only x", "float16"))
def test_accurate(name, implementation):
    CASES[name].check(implementation=implementation)


@pytest.fixture(params=with_slow(TILES, "staged", "split"))
def each_tile(request, monkeypatch):
    default = cost.ranked
    chosen = lambda problem, device: (
        [TILES[request.param]] if problem.residuals == 2 else default(problem, device)
    )
    monkeypatch.setattr(cost, "ranked", chosen)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("each_tile", "two_multiprocessors", "repeating_a_store_is_no_race")
def test_interpreted():
    Case((384,), 64, 256, 640, frozen=("w_gate", "w_up", "w_down")).check(interpreted)


@pytest.mark.gpu
@pytest.mark.usefixtures("each_tile")
def test_every_way_through_the_epilogue():
    Case((3000,), 648, 2056).check()


@pytest.mark.parametrize(
    "options",
    [{"activation": "relu"}, {"activation": jnp.square}, {"activation": None}, {"recipe": "float8_rows"}],
    ids=["relu", "a function", "none", "recipe"],
)
def test_it_is_the_two_calls(options, implementation):
    x, *weights = (
        integers(i, shape, bound=1) for i, shape in enumerate([(20, 16), (16, 8), (16, 8), (8, 16)])
    )
    how = {"implementation": implementation, "recipe": options.get("recipe")}
    in_two = lambda x, gate, up, down: matmul(gated_matmul(x, gate, up, **how | options), down, **how)
    pull_back = lambda function: jax.jit(lambda *a: jax.vjp(function, *a)[1](x))(x, *weights)
    jax.tree.map(assert_same, pull_back(functools.partial(gated_mlp, **how | options)), pull_back(in_two))


def test_quantised_weights_a_vector_and_a_residual_that_broadcasts():
    x, w, residual = integers(0, (16,)), integers(1, (16, 16)), integers(2, ())
    q = quantize(w, jnp.int8, block=(None, 1))
    assert_same(gated_mlp(x, q, q, q, residual=residual), matmul(gated_matmul(x, q, q), q, residual=residual))


def test_vmap(kernels_run_as_their_definitions):
    case = Case((30,), 16, 24)
    first, second = case.arguments(0), case.arguments(1)
    both = jax.jit(jax.vmap(case.function()))(*jax.tree.map(lambda *x: np.stack(x), first, second))
    case.assert_right(second, jax.tree.map(lambda x: x[1], both))


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ([(4, 8), (2, 8, 6), (8, 6), (6, 8)], "w_gate must be a matrix"),
        ([(4, 8), (8, 6), (8, 6), (8, 6)], "w_down must take the 6 hidden units"),
        ([(4, 8), (8, 6), (8, 5), (6, 8)], "w_gate and w_up must have the same shape"),
        ([(4, 7), (8, 6), (8, 6), (6, 8)], r"x of shape \(4, 7\) and w_gate"),
    ],
)
def test_wrong_shapes_are_named(shapes, cause):
    with pytest.raises(ValueError, match=cause):
        jax.eval_shape(functools.partial(gated_mlp, implementation="kernel"), *(of(*x) for x in shapes))


def test_both_passes_are_nothing_but_products():
    mlp = functools.partial(gated_mlp, implementation="kernel")
    weights = of(4096, 14336), of(4096, 14336), of(14336, 4096)
    compiled, reports = compiled_with_reports(with_gradients(mlp), of(16384, 4096), *weights)
    assert not re.search(r" fusion\(", compiled.as_text())
    (report,) = (x for x in reports if "gated_mlp_backward" in x.name)
    (main_loop,) = report.steps()
    # Four scalars spill between tiles. The next smaller tile has room for them, and is 3% slower.
    assert not report.serialized and not re.search(r"\b(LDL|STL)", main_loop.sass)
