"""On XLA, on the kernels' own passes with each launch run as its definition, and on a Hopper where there is one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import linear_cross_entropy
from jax_cluster._ops.loss import operands
from tests.ops.loss.cases import CASES, Case, random_case
from tests.ops.matmul.cases import BF16
from tests.support.interpreter import interpreted


@pytest.fixture
def short_chunks(monkeypatch):
    """No other test has these tests' shapes, so what they trace can stay in JAX's caches."""
    monkeypatch.setattr(operands, "_CHUNK_BYTES", 0)
    monkeypatch.setattr(operands, "_LEAST_CHUNK", 128)


@pytest.mark.parametrize("name", CASES)
def test_accuracy(name, implementation):
    CASES[name].check(implementation=implementation)


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("seed", range(3))
def test_random_cases_in_several_chunks(seed, implementation):
    case = dataclasses.replace(random_case(seed, largest=90), tokens=[(301,), (3, 131), (290, 1)][seed])
    case.check(implementation=implementation)


@pytest.mark.usefixtures("short_chunks")
def test_the_backward_pass_takes_over_the_first_chunk(implementation):
    case = Case(tokens=(3, 111), V=400, bias="far", reduction="none", residual=True)
    x, labels, cotangent = arguments = case.arguments()
    out, pull_back = jax.jit(lambda x: jax.vjp(lambda x: case.loss(implementation)(x, labels), x))(x)
    assert max(y.size for y in jax.tree.leaves(pull_back)) <= 128 * case.V
    for _ in range(2):  # The first pass must leave what was saved as it is.
        case.assert_right(arguments, {"out": out} | jax.jit(lambda f: f(cotangent))(pull_back)[0])


@pytest.mark.usefixtures("short_chunks", "two_multiprocessors")
@pytest.mark.parametrize(
    "case",
    [
        Case(tokens=(140,), V=400, D=128, transposed=True, bias="far", cap=200.0, reduction="none"),
        Case(tokens=(20,), V=640, D=320, smoothing=0.1, gradients=False),
        Case(tokens=(12,), V=75, bias="low", gradients=False),  # One column of padding would outweigh all.
    ],
    ids=str,
)
def test_the_interpreted_kernels(case):
    case.check(interpreted)


def test_a_label_past_the_vocabulary_gives_nan(implementation):
    case = Case(tokens=(4,), V=20, D=8, reduction="none", ignored=0)
    x, _, cotangent = case.arguments()
    results = jax.jit(case.function(implementation))(x, np.int32([20, 3, 2**31 - 1, 19]), cotangent)
    assert np.isnan(results["out"]).tolist() == [True, False, True, False]
    assert np.isnan(np.float32(results["x"])).any(1).tolist() == [True, False, True, False]


def test_the_softmaxs_coefficient_may_vanish(implementation):
    """The loss less the log-sum-exp is the label's logit, negated."""
    x, labels, _ = Case(ignored=0).arguments()

    def logit(x):
        loss, lse = linear_cross_entropy(
            **x, labels=labels, reduction="sum", return_residual=True, implementation=implementation
        )
        return lse.sum() - loss

    expected = np.float32(x["w"].T[labels])
    np.testing.assert_allclose(np.float32(jax.jit(jax.grad(logit))(x)["x"]), expected, rtol=0, atol=2**-18)


@pytest.mark.parametrize("name", ["x", "weights"])
def test_one_gradient_alone(name, implementation):
    case = Case(weights=True, cotangent=1)
    x, labels, cotangent = case.arguments()
    alone = jax.jit(jax.grad(lambda y: case.loss(implementation)(x | {name: y}, labels)))(x[name])
    together = jax.jit(case.function(implementation))(x, labels, cotangent)[name]
    np.testing.assert_allclose(np.float32(alone), np.float32(together), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("tokens", "depth"), [(0, 8), (3, 0)])
def test_sizes_of_zero(tokens, depth, implementation):
    x, w, labels = np.ones((tokens, depth), BF16), np.ones((depth, 5), BF16), np.zeros(tokens, int)
    loss = lambda x, w: linear_cross_entropy(x, w, labels, implementation=implementation)
    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, w)
    assert value == pytest.approx(np.log(5) if tokens else 0)
    assert [(y.shape, y.any()) for y in gradients] == [(x.shape, False), (w.shape, False)]


def test_vmap_with_a_shared_weight(implementation):
    case = Case(tokens=(9,), V=24, D=8)
    (x, labels, cotangent), (other, other_labels, _) = case.arguments(0), case.arguments(1)
    both = x | {"x": jnp.stack([other["x"], x["x"]])}, np.stack([other_labels, labels]), cotangent
    together = jax.jit(jax.vmap(case.function(implementation), ({"x": 0, "w": None}, 0, None)))(*both)
    case.assert_right((x, labels, cotangent), jax.tree.map(lambda y: y[1], together))


@pytest.mark.gpu
def test_a_weight_past_32_bits():
    """Only the last words can be chosen."""
    case, before = Case(tokens=(64,), V=512, D=8192, transposed=True, bias="normal"), 1 << 18
    arguments = case.arguments()

    @jax.jit
    def run(x, labels, cotangent):
        more = {
            "w": jnp.pad(x["w"], ((before, 0), (0, 0))),
            "bias": jnp.pad(x["bias"], (before, 0), constant_values=-np.inf),
        }
        results = case.function()(x | more, jnp.where(labels < 0, labels, labels + before), cotangent)
        return results | {name: results[name][before:] for name in more}

    case.assert_right(arguments, run(*arguments))
