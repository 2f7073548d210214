"""`linear_cross_entropy` on 8 CPU devices: its values, and that neither logits nor weights travel."""

import re

import jax
import numpy as np
import pytest
from jax import P

from jax_cluster import linear_cross_entropy
from jax_cluster._ops.loss import operands
from tests.runtime.transforms.helpers import assert_alike, each_mesh, make_mesh, normal, shard

pytestmark = pytest.mark.usefixtures("each_path_on_cpu")
D, V = 24, 4 * 56
LABELS = np.random.default_rng(0).integers(-20, V, (4, 70))
ARRAYS = normal(0, 4, 70, D), normal(1, V, D), np.float32(normal(2, V) + 60 * (np.arange(V) % 8 == 7))


def loss_and_gradients(**options):
    def loss(x, w, bias):
        out = linear_cross_entropy(x, w, LABELS, transpose_w=True, bias=bias, z_loss=1e-3, **options)
        return sum(y.sum() for y in jax.tree.leaves(out))

    return jax.value_and_grad(loss, (0, 1, 2))


def shapes_in(compiled, collectives):
    lines = re.findall(rf"= (.*?) (?:{collectives})(?:-start)?\(", compiled.as_text())
    return [
        tuple(map(int, sizes.split(","))) for line in lines for sizes in re.findall(r"\[([\d,]+)\]", line)
    ]


@each_mesh
@pytest.mark.parametrize(
    ("tokens", "options"),
    [(P("data"), {}), (P("model", "data"), {"label_smoothing": 0.1, "return_residual": True})],
    ids=["tokens and vocabulary", "tokens on the vocabulary's axis too"],
)
def test_values_and_traffic(kind, tokens, options, monkeypatch):
    monkeypatch.setattr(operands, "_CHUNK_BYTES", 0)
    monkeypatch.setattr(operands, "_LEAST_CHUNK", 128)
    fn, mesh = loss_and_gradients(**options), make_mesh(kind, data=2, model=4)
    want = jax.jit(fn)(*ARRAYS)
    with jax.set_mesh(mesh):
        arrays = shard(mesh, ARRAYS, (tokens, P("model"), P("model")))
        compiled = (
            jax.jit(fn, out_shardings=(None, tuple(x.sharding for x in arrays))).lower(*arrays).compile()
        )
        assert_alike(compiled(*arrays), want)

    has_words = lambda shape: bool({V, V // 4} & set(shape))
    assert not any(map(has_words, shapes_in(compiled, "all-gather|all-to-all|collective-permute")))
    summed = {tuple(size for size in shape if size > 1) for shape in shapes_in(compiled, "all-reduce")}
    assert {tuple(sorted(shape)) for shape in summed if has_words(shape)} == {(D, V // 4), (V // 4,)}


def test_each_device_of_a_shard_map_has_its_own_tokens():
    def per_device(x, w, labels):
        return jax.lax.psum(linear_cross_entropy(x, w, labels, transpose_w=True, reduction="sum"), "data")

    mesh, specs = make_mesh("auto", data=4), (P("data"), P(), P("data"))
    mapped = jax.shard_map(per_device, mesh=mesh, in_specs=specs, out_specs=P())
    whole = lambda *arrays: linear_cross_entropy(*arrays, transpose_w=True, reduction="sum")
    assert_alike(*(jax.jit(jax.value_and_grad(fn, (0, 1)))(*ARRAYS[:2], LABELS) for fn in (mapped, whole)))


def test_each_tokens_loss_on_a_mesh_that_tracing_does_not_see():
    mesh, arrays = make_mesh("auto", data=2, model=4), [np.asarray(x) for x in ARRAYS[:2]]
    shardings = [jax.NamedSharding(mesh, spec) for spec in (P("data"), P("model"))]
    vjp = lambda *x: jax.vjp(
        lambda *x: linear_cross_entropy(*x, LABELS, transpose_w=True, reduction="none"), *x
    )[1]
    pull = lambda pull_back: pull_back(np.float32(LABELS % 3))
    both = jax.jit(lambda *x: pull(vjp(*x)), in_shardings=shardings).lower(*arrays).compile()
    want = jax.jit(lambda *x: pull(vjp(*x)))(*arrays)
    assert_alike(both(*arrays), want)
    assert not any(V in shape for shape in shapes_in(both, "all-gather"))
    left_the_mesh = jax.device_put(jax.jit(vjp, in_shardings=shardings)(*arrays), jax.devices("cpu")[0])
    assert_alike(jax.jit(pull)(left_the_mesh), want)
