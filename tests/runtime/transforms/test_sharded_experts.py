"""Grouped products and `moe_mlp` on 8 CPU devices: their values, and that the weights stay where they are."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from jax_cluster import moe_mlp, ragged_dot
from tests.runtime.transforms.helpers import assert_alike, each_mesh, make_mesh, normal, shard

pytestmark = pytest.mark.usefixtures("each_path_on_cpu")
# Only the weights have both of these sizes or their parts, so a collective of weights shows in its shape.
E, D, F = 8, 20, 44
ROWS, W, BIAS = normal(0, 64, D), normal(1, E, D, F), normal(2, E, F)
SIZES = np.int32([3, 0, 17, 9, 1, 20, 0, 11])


def moved_weights(compiled):
    """Gradients may be all-reduced, but nothing of the weights' shape may travel otherwise."""
    moved = re.findall(
        r"= (.*?) (?:all-gather|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text()
    )
    shapes = [
        set(map(int, sizes.split(","))) for line in moved for sizes in re.findall(r"\[([\d,]+)\]", line)
    ]
    return [sizes for sizes in shapes if sizes & {D, D // 2, D // 4} and sizes & {F, F // 2, F // 4}]


def sorted_lengths(compiled):
    return set(map(int, re.findall(r"s32\[(?:1,)?(\d+)\]\S*\) sort\(", compiled.as_text())))


def with_gradients(fn):
    """The cotangent is fixed, so the output's roundings do not reach the gradients."""

    def run(*arrays):
        out, pull_back = jax.vjp(fn, *arrays)
        return out, *pull_back(jnp.zeros_like(out) + normal(9, *out.shape))

    return run


def check(fn, kind, arrays, specs):
    fn, mesh = with_gradients(fn), make_mesh(kind, data=2, model=4)
    want = jax.jit(fn)(*arrays)
    with jax.set_mesh(mesh):
        arrays = shard(mesh, arrays, specs)
        compiled = jax.jit(fn, out_shardings=(None, *(x.sharding for x in arrays))).lower(*arrays).compile()
        assert_alike(compiled(*arrays), want)
    assert not moved_weights(compiled)
    return compiled


def grouped(lhs, rhs, bias):
    return ragged_dot(lhs, rhs, SIZES, bias=bias)


@each_mesh
@pytest.mark.parametrize(
    "specs",
    [
        (P("data"), P("model"), P("model")),
        (P("model"), P("model", None, "data"), P("model", "data")),
        (P("data", "model"), P(None, "model"), P()),
    ],
    ids=["rows and experts", "rows on the experts' axis", "rows and the contracted axis"],
)
def test_ragged_dot(kind, specs):
    check(grouped, kind, (ROWS, W, BIAS), specs)


def test_a_gathered_weight_is_noticed():
    mesh = make_mesh("auto", data=2, model=4)
    (w,) = shard(mesh, [W], [P("model")])
    assert moved_weights(
        jax.jit(lambda w: w * 2, out_shardings=jax.NamedSharding(mesh, P())).lower(w).compile()
    )


def test_out_sharding():
    with jax.set_mesh(mesh := make_mesh("explicit", data=2, model=4)):
        arrays = shard(mesh, (ROWS, W, SIZES), (P("model"), P("model"), P("model")))
        out = jax.jit(functools.partial(ragged_dot, out_sharding=P("model", "data")))(*arrays)
    assert out.sharding.spec == P("model", "data")
    assert_alike(out, ragged_dot(ROWS, W, SIZES))


EXPERTS = np.random.default_rng(0).integers(-1, E + 1, (4, 8, 2))
LAYER = (
    normal(3, 4, 8, D),
    normal(4, 4, 8, 2, dtype=np.float32),
    *((normal(seed, E, D, F) / math.sqrt(D)).astype(W.dtype) for seed in (5, 6)),
    normal(7, E, F, D),
    normal(8, E, D),
)


def layer(x, weights, w_gate, w_up, w_down, bias_down):
    return moe_mlp(x, w_gate, w_up, w_down, EXPERTS, weights, bias_down=bias_down)


def layer_specs(tokens, experts=None, hidden=None):
    return tokens, tokens, *[P(experts, None, hidden)] * 2, P(experts, hidden), P(experts)


@each_mesh
@pytest.mark.parametrize(
    "specs",
    [
        layer_specs(P("data"), "model"),
        pytest.param(layer_specs(P("model", "data"), "model", "data"), marks=pytest.mark.slow),
    ],
    ids=["tokens and experts", "tokens on the axes of the experts and the hidden width"],
)
def test_moe_mlp(kind, specs):
    check(layer, kind, LAYER, specs)


@each_mesh
def test_each_device_orders_only_its_own_tokens(kind, each_path_on_cpu):
    compiled = check(layer, kind, LAYER, layer_specs(P("data", "model")))
    if (kind, each_path_on_cpu) != ("auto", "xla_path"):  # There XLA divides the definition as it sees fit.
        assert sorted_lengths(compiled) == {EXPERTS.size // 8}


MESH = functools.partial(make_mesh, "auto", data=2, model=4)
SPECS = layer_specs(P("data"), "model")


def on_unseen_mesh(fn):
    """With NumPy's arrays, tracing does not see the mesh of `in_shardings`."""
    shardings = [jax.NamedSharding(MESH(), spec) for spec in SPECS]
    return jax.jit(fn, in_shardings=shardings).lower(*map(np.asarray, LAYER)).compile()


@pytest.mark.parametrize("is_seen", [True, False])
def test_a_backward_pass_may_leave_the_auto_mesh(is_seen):
    vjp, cotangent = jax.jit(functools.partial(jax.vjp, layer)), normal(9, *LAYER[0].shape)
    pull = jax.jit(lambda pull_back: pull_back(cotangent))
    sharded = vjp if is_seen else on_unseen_mesh(functools.partial(jax.vjp, layer))
    _, pull_back = sharded(*shard(MESH(), LAYER, SPECS))
    assert_alike(pull(jax.device_put(pull_back, jax.devices("cpu")[0])), pull(vjp(*LAYER)[1]))


def test_moe_mlp_on_a_mesh_that_tracing_does_not_see(each_path_on_cpu):
    fn = with_gradients(layer)
    compiled = on_unseen_mesh(fn)
    assert_alike(compiled(*shard(MESH(), LAYER, SPECS)), jax.jit(fn)(*LAYER))
    if each_path_on_cpu != "xla_path":
        assert sorted_lengths(compiled) == {EXPERTS.size // 2}
