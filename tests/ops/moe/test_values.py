"""On XLA, on the kernels' own passes with each launch run as its definition, and on a Hopper where there is one."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import moe_mlp
from tests.ops.matmul.cases import BF16, F32
from tests.ops.moe.cases import CASES, Case, random_case
from tests.support.interpreter import interpreted


@pytest.mark.parametrize(
    "case",
    [*CASES, random_case(0, largest=90), pytest.param(random_case(1, largest=90), marks=pytest.mark.slow)],
    ids=str,
)
def test_accuracy(case, implementation):
    case.check(implementation=implementation)


@pytest.mark.usefixtures("two_multiprocessors", "repeating_a_store_is_no_race")
def test_the_interpreted_kernels():
    Case(tokens=(20,), biases=True, first=3).check(interpreted)


def test_a_nan_reaches_only_its_experts_tokens(implementation):
    case = Case(biases=True)
    x, experts, first, d_out = arguments = case.arguments()
    run = jax.jit(case.function(implementation))
    clean = run(*arguments)
    for name in ("w_up", "w_down", "bias_down"):
        x[name][2] = np.nan
    results, is_spared = run(x, experts, first, d_out), (experts != 2).all(-1)
    for name, ours in results.items():
        own = is_spared if name in ("out", "x", "weights") else [0, 1, 3]
        np.testing.assert_array_equal(np.float32(ours)[own], np.float32(clean[name])[own], name)
    assert np.isnan(np.float32(results["out"])[~is_spared]).all()


def test_the_parts_of_the_experts_add_up_to_the_whole(implementation):
    case = Case(out=F32)
    x, experts, _, _ = case.arguments()
    layer = jax.jit(case.layer(implementation))
    part = lambda first: {name: y[first : first + 2] if name.startswith("w_") else y for name, y in x.items()}
    parts = sum(layer(part(first), experts, first) for first in (0, 2))
    np.testing.assert_allclose(parts, layer(x, experts, 0), atol=1e-5)


def test_the_backward_pass_keeps_nothing_of_the_rows_size(implementation):
    case = Case(tokens=(64,), D=128, F=8, k=4)
    x, experts, first, _ = case.arguments()
    layer = case.layer(implementation)
    kept = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(lambda x: layer(x, experts, first), x)[1], x))
    assert max(y.size for y in kept) == x["x"].size
    assert sum(y.size == 64 * 4 * 8 and jnp.issubdtype(y.dtype, jnp.floating) for y in kept) == 2


def test_activations_that_differ_only_in_their_derivative(implementation):
    x, experts, _, _ = Case().arguments()

    def gradient(activation):
        layer = functools.partial(
            moe_mlp, experts=experts, activation=activation, implementation=implementation
        )
        return jax.jit(jax.grad(lambda x: layer(**x).astype(F32).sum()))(x)["w_gate"]

    assert gradient(jnp.tanh).any() and not gradient(lambda z: jax.lax.stop_gradient(jnp.tanh(z))).any()


@pytest.mark.parametrize("empty", [{"tokens": (0,)}, {"k": 0}, {"D": 0}, {"F": 0}, {"E": 0}], ids=str)
def test_sizes_of_zero(empty, implementation):
    sizes = dataclasses.asdict(Case()) | empty
    (tokens,), D, F, E, k = (sizes[name] for name in ("tokens", "D", "F", "E", "k"))
    shapes = {
        "x": (tokens, D),
        "w_gate": (E, D, F),
        "w_up": (E, D, F),
        "w_down": (E, F, D),
        "weights": (tokens, k),
    }
    x = {name: np.ones(shape, BF16) for name, shape in shapes.items()}
    results = jax.jit(Case().function(implementation))(x, np.zeros((tokens, k), np.int32), 0, x["x"])
    assert {name: y.shape for name, y in results.items()} == shapes | {"out": shapes["x"]}
    assert not any(y.any() for y in results.values())


def test_vmap_with_shared_weights(implementation):
    case = Case(tokens=(9,), D=16, F=8, biases=True)
    (x, *first), (_, *second) = case.arguments(0), case.arguments(1)
    run = case.function(implementation)
    together = jax.jit(jax.vmap(run, (None, 0, 0, 0)))(x, *map(np.stack, zip(first, second, strict=True)))
    for name, alone in jax.jit(run)(x, *second).items():
        np.testing.assert_array_equal(together[name][1], alone, name, strict=True)
