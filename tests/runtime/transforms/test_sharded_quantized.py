"""Quantised weights and the recipes on 8 CPU devices."""

import functools

import jax.numpy as jnp
import pytest
from jax import P

from jax_cluster import Quantized, gated_matmul, matmul, moe_mlp, quantize
from tests.runtime.transforms.helpers import each_mesh, normal, run_sharded, with_gradients

pytestmark = pytest.mark.usefixtures("each_path_on_cpu")
X, W = normal(0, 2, 128, 512), normal(1, 512, 512)


def with_rows_gradient(product, block=None):
    return lambda x, *w: with_gradients(lambda x: product(x, Quantized(*w, block=block)))(x)


@each_mesh
def test_weights_stay_where_they_are(kind):
    def mlp(x, w):
        up, down = (quantize(y, jnp.uint4, block=(64, 1), zero_points=True) for y in (w, w.T))
        return with_gradients(lambda x: matmul(gated_matmul(x, up, up), down))(x)

    assert run_sharded(mlp, kind, (X, W / 32), [P("data"), P(None, "model")])[1] == {"all-reduce"}


@each_mesh
def test_devices_may_share_a_block_but_not_divide_a_partial_one(kind):
    specs = [P(None, None, "model"), P("model"), P()]
    for depth, block in ((512, (256, 1)), (200, (128, 1))):
        w = quantize(W[:depth], jnp.int4, block=block)
        run_sharded(with_rows_gradient(matmul, block), kind, (X[..., :depth], w.values, w.scales), specs)


@each_mesh
def test_experts(kind):
    w, ids = quantize(normal(1, 4, 64, 64), jnp.int4, block=(32, 1)), jnp.arange(32).reshape(16, 2) * 7 % 4
    layer = lambda x, w: moe_mlp(x, w, w, w, ids, jnp.ones(ids.shape))
    specs = [P(), P("model"), P("model")]
    run_sharded(with_rows_gradient(layer), kind, (X[0, :16, :64], w.values, w.scales), specs)


@each_mesh
@pytest.mark.parametrize(
    ("recipe", "specs"),
    [
        ("float8_rows", [P("data", None, "model"), P("model")]),
        ("float8_blocks", [P("data"), P(None, "model")]),
    ],
)
def test_a_recipe_has_the_same_scales_on_any_mesh(kind, recipe, specs):
    product = with_gradients(functools.partial(matmul, recipe=recipe))
    assert run_sharded(product, kind, (X, W), specs)[1] == {"all-reduce"}


@pytest.mark.slow
@each_mesh
def test_a_recipe_on_shards_that_are_smaller_than_its_blocks(kind):
    product = with_gradients(functools.partial(matmul, recipe="float8_blocks"))
    run_sharded(product, kind, (X[..., :256], W[:256, :200]), [P("data", "model"), P(None, "model")])
