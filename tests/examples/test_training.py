import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from train import train

from tests.examples.models import OURS, PLAIN, TINY, tiny_weights

pytestmark = pytest.mark.usefixtures("exact_float32")

TOKENS = np.random.default_rng(0).integers(TINY.vocabulary, size=(2, 17))


def test_loss_falls_as_with_jax_nn():
    ours, plain = (
        list(train(model, jax.tree.map(jnp.copy, tiny_weights()), [TOKENS] * 10, jnp.float32, 1e-2))
        for model in (OURS, PLAIN)
    )
    np.testing.assert_allclose(ours, plain, rtol=1e-3)
    assert ours[-1] < ours[0] / 2


def test_unrolled_layers_give_the_cross_entropy_of_scanned_ones():
    weights = tiny_weights()
    layers = [jax.tree.map(lambda x: x[i], weights["layers"]) for i in range(TINY.layers)]
    logits = jax.jit(PLAIN.logits)(weights, TOKENS[:, :-1])
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()
    np.testing.assert_allclose(jax.jit(OURS.loss)(weights | {"layers": layers}, TOKENS), expected, rtol=1e-5)
