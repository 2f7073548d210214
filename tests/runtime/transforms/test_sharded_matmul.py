"""Products on 8 CPU devices: their values, and the collectives that they need."""

import functools

import jax
import pytest
from jax import P

from jax_cluster import dot_general, gated_matmul, gated_mlp, matmul
from tests.runtime.transforms.helpers import (
    assert_alike,
    each_mesh,
    make_mesh,
    normal,
    run_sharded,
    shard,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("each_path_on_cpu")
X, W, W2, BIAS = normal(0, 4, 16, 64), normal(1, 64, 32) / 8, normal(2, 64, 32) / 8, normal(3, 32)
W, W2 = W.astype(X.dtype), W2.astype(X.dtype)


def layer(x, w, bias):
    return matmul(x, w, bias=bias, activation="gelu")


@each_mesh
@pytest.mark.parametrize("rows", [P("data"), P(None, "data")], ids=["batch", "rows"])
def test_rows_and_columns_stay_where_they_are(kind, rows):
    arrays, specs = (X, W, BIAS), [rows, P(None, "model"), P("model")]
    output, moved = run_sharded(layer, kind, arrays, specs)
    assert not moved and output.addressable_shards[0].data.size * 8 == output.size
    assert run_sharded(with_gradients(layer), kind, arrays, specs)[1] == {"all-reduce"}


@each_mesh
def test_the_contracted_axis_is_summed_before_the_activation(kind):
    specs = [P("data", None, "model"), P("model"), P()]
    assert run_sharded(with_gradients(layer), kind, (X, W, BIAS), specs)[1] == {"all-reduce"}


@each_mesh
@pytest.mark.parametrize(
    "specs", [(P(None, "model"), P("model")), (P(), P(None, "model"))], ids=["hidden", "output"]
)
def test_a_whole_mlp(kind, specs):
    arrays, (first, last) = (X, W, W2, W.T), specs
    assert run_sharded(with_gradients(gated_mlp), kind, arrays, [P("data"), first, first, last])[1] == {
        "all-reduce"
    }


@each_mesh
@pytest.mark.parametrize(("x", "w"), [(P("data"), P(None, "model")), (P(None, None, "model"), P("model"))])
def test_gated(kind, x, w):
    assert run_sharded(with_gradients(gated_matmul), kind, (X, W, W2), [x, w, w])[1] == {"all-reduce"}


@each_mesh
def test_batch_and_tokens_both_sharded(kind):
    assert run_sharded(with_gradients(matmul), kind, (X, W), [P("data", "model"), P()])[1] == {"all-reduce"}


@each_mesh
def test_weights_sharded_along_the_batchs_mesh_axis_are_gathered(kind):
    assert (
        "all-gather" in run_sharded(with_gradients(matmul), kind, (X, W), [P("data"), P("data", "model")])[1]
    )


@each_mesh
def test_transposes(kind):
    product = with_gradients(functools.partial(matmul, transpose_a=True, transpose_b=True))
    assert run_sharded(product, kind, (X[0].T, W.T), [P(None, "data"), P("model")])[1] == {"all-reduce"}


@each_mesh
def test_dot_general_keeps_sharded_heads(kind):
    project = functools.partial(dot_general, dimension_numbers=(((2,), (0,)), ((), ())))
    specs = [P("data"), P(None, "model")]
    assert run_sharded(with_gradients(project), kind, (X, W.reshape(64, 4, 8)), specs)[1] == {"all-reduce"}


@each_mesh
def test_inside_shard_map(kind):
    mesh, specs = make_mesh(kind, data=2, model=4), (P("data"), P(None, "model"), P("model"))
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=P("data", None, "model"))
    want = with_gradients(layer)(X, W, BIAS)
    with jax.set_mesh(mesh):
        assert_alike(jax.jit(with_gradients(mapped))(*shard(mesh, (X, W, BIAS), specs)), want)
