"""The adapters inside the real Flax layers."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cluster
from jax_cluster import flax_attention_fn
from jax_cluster._runtime import dispatch
from tests.runtime.transforms.helpers import assert_alike, normal

linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")

X = normal(0, 2, 6, 16, dtype=np.float32)
PADDING = 3.0 * (np.arange(6) < np.array([6, 4])[:, None, None, None])  # Flax's masks are floats.
close = functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-5)


@pytest.fixture(autouse=True)
def fresh_warnings_and_full_precision(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    with jax.default_matmul_precision("highest"):
        yield


def nnx_layer(attention_fn=nnx.dot_product_attention, **options):
    options = {"decode": False} | options
    return nnx.MultiHeadAttention(4, 16, attention_fn=attention_fn, rngs=nnx.Rngs(0), **options)


def linen_layer(attention_fn=linen.dot_product_attention, **options):
    layer = linen.MultiHeadAttention(4, attention_fn=attention_fn, **options)
    variables = linen.MultiHeadAttention(4, decode=layer.decode).init(jax.random.key(0), X)
    return layer.bind(variables, rngs={"dropout": jax.random.key(1)}, mutable=True)


each_flax = pytest.mark.parametrize("layer", [nnx_layer, linen_layer])


@each_flax
def test_masks_reach_the_adapter(layer):
    close(layer(flax_attention_fn())(X, mask=PADDING), layer()(X, mask=PADDING))


@each_flax
@pytest.mark.parametrize("x", [X[0], np.stack([X, -X, 2 * X])], ids=["unbatched", "two_batch_axes"])
def test_any_number_of_batch_axes(layer, x):
    close(layer(flax_attention_fn(is_causal=True))(x), layer()(x, mask=linen.make_causal_mask(x[..., 0])))


def test_is_causal_from_either_side():
    want = nnx_layer()(X, is_causal=True)
    close(nnx_layer(flax_attention_fn())(X, is_causal=True), want)
    close(nnx_layer(flax_attention_fn(is_causal=True))(X, is_causal=False), want)


@each_flax
def test_decoding_equals_the_whole_sequence(layer):
    attention_fn = flax_attention_fn(is_causal=True, local_window_size=(2, 0))
    decoder = layer(attention_fn, decode=True)
    if layer is nnx_layer:
        decoder.init_cache(X.shape)
    close(jnp.concatenate([decoder(X[:, t : t + 1]) for t in range(6)], axis=1), layer(attention_fn)(X))


@each_flax
def test_dropout_goes_to_flax_with_the_options(layer):
    options = {"dropout_rate": 0.5, "deterministic": False}
    window = np.abs(np.arange(6) - np.arange(6)[:, None]) <= 1
    with pytest.warns(jax_cluster.FallbackWarning, match="dropout"):
        got = layer(flax_attention_fn(local_window_size=1), **options)(X)
    close(got, layer(**options)(X, mask=window))


def test_options_that_flax_lacks_take_our_dropout():
    attend = flax_attention_fn(sinks=jnp.ones(2), implementation="xla")
    ours = {
        "sinks": jnp.ones(2),
        "dropout_rate": 0.5,
        "dropout_key": DROPOUT["dropout_rng"],
        "implementation": "xla",
    }
    close(
        attend(*TOKENS, **DROPOUT, broadcast_dropout=False),
        jax_cluster.dot_product_attention(*TOKENS, **ours),
    )
    with pytest.raises(ValueError, match="no sinks"):
        attend(*TOKENS, einsum_dot_general=doubled_dot)


@pytest.mark.parametrize("is_shared", [True, False])
def test_dropout_runs_on_the_kernels(is_shared, kernel_path_on_cpu):
    zeros, value = jnp.zeros((2, 64, 2, 64), jnp.bfloat16), jnp.eye(64, dtype=jnp.bfloat16)[:, None]
    attend = functools.partial(flax_attention_fn(), **DROPOUT, broadcast_dropout=is_shared)
    with dispatch.recorded_decisions() as decisions:
        weights = 64 * np.float32(attend(zeros, zeros, zeros + value[None]))
    assert [decision.backend for decision in decisions] == ["kernel"]
    assert set(np.unique(weights)) == {0, 2} and abs(weights.mean() - 1) < 0.1
    assert (weights[0] == weights[1]).all() == (weights[:, :, 0] == weights[:, :, 1]).all() == is_shared


def test_weights_are_sown():
    ours, theirs = linen_layer(flax_attention_fn()), linen_layer()
    with pytest.warns(jax_cluster.FallbackWarning, match="sow_weights"):
        close(ours(X, sow_weights=True), theirs(X, sow_weights=True))
    close(*(layer.variables["intermediates"]["attention_weights"][0] for layer in (ours, theirs)))


TOKENS = [normal(seed, 2, 6, 2, 8, dtype=np.float32) for seed in range(3)]


@pytest.mark.parametrize(
    ("precision", "lowered"),
    [
        ("fastest", "DEFAULT"),
        ("bfloat16_3x", "HIGH,"),
        (jax.lax.Precision.HIGH, "HIGH,"),
        (["fastest", "high"], "HIGH,"),
        ("F32_F32_F32", "lhs_precision_type = f32"),
        (jax.lax.DotAlgorithmPreset.DEFAULT, "DEFAULT"),
    ],
)
def test_every_spelling_of_precision(precision, lowered):
    ours = jax.jit(functools.partial(flax_attention_fn(implementation="xla"), precision=precision))
    text = ours.lower(*TOKENS).as_text()
    assert lowered in text and "HIGHEST" not in text
    np.testing.assert_allclose(ours(*TOKENS), linen.dot_product_attention(*TOKENS), atol=0.02)


def doubled_dot(*args, **keywords):
    return 2 * jax.lax.dot_general(*args, **keywords)


DROPOUT = {"dropout_rate": 0.5, "dropout_rng": np.uint32([0, 1])}


@pytest.mark.filterwarnings("ignore::jax_cluster.FallbackWarning")
@pytest.mark.parametrize(
    ("flax", "keywords"),
    [
        (linen, {"force_fp32_for_softmax": True, "dtype": jnp.bfloat16}),
        (linen, {"force_fp32_for_softmax": True, "dtype": jnp.bfloat16} | DROPOUT),
        (linen, {"einsum_dot_general": doubled_dot}),
        (linen, {"bias": np.arange(6)}),
        (nnx, {"promote_dtype": lambda arrays, dtype: [x.astype(jnp.float16) for x in arrays]}),
        (nnx, {"is_causal": True, "broadcast_dropout": False} | DROPOUT),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else x.__name__,
)
def test_arguments_mean_what_they_do_in_flax(flax, keywords):
    want = flax.dot_product_attention(*TOKENS, **keywords)
    assert_alike(flax_attention_fn()(*TOKENS, **keywords), want, roundings=3)


def test_a_dot_algorithm_goes_to_flax():
    algorithm = jax.lax.DotAlgorithm(np.float16, np.float16, np.float32)
    with pytest.warns(jax_cluster.FallbackWarning, match="DotAlgorithm"):
        program = jax.make_jaxpr(functools.partial(flax_attention_fn(), precision=algorithm))(*TOKENS)
    assert str(program).count("precision=DotAlgorithm(") == 2


def test_integers_are_promoted():
    tokens = [np.int32(x) for x in TOKENS]
    close(flax_attention_fn()(*tokens), linen.dot_product_attention(*tokens))


@pytest.mark.parametrize("flax", [linen, nnx])
def test_every_keyword_of_flax_is_taken(flax):
    names = lambda function: inspect.signature(function).parameters.keys()
    assert names(flax.dot_product_attention) <= names(flax_attention_fn())


def test_unknown_options_are_refused():
    with pytest.raises(TypeError, match=r"no option causal; it takes .*is_causal"):
        flax_attention_fn(causal=True)


@pytest.mark.parametrize("implementation", ["xla", pytest.param("kernel", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("flavour", ["nnx", "linen"])
def test_a_whole_layer_with_its_gradients(flavour, implementation):
    x = normal(1, 2, 128, 128)
    dot_general = functools.partial(jax_cluster.dot_general, implementation=implementation)
    ours = {"qkv_dot_general": dot_general, "out_dot_general": dot_general}
    ours["attention_fn"] = flax_attention_fn(implementation=implementation)

    def output_and_gradients(**options):
        if flavour == "nnx":
            layer = nnx.MultiHeadAttention(
                2, 128, dtype=jnp.bfloat16, decode=False, rngs=nnx.Rngs(0), **options
            )
            graph, weights = nnx.split(layer)
            apply = lambda weights: nnx.merge(graph, weights)(x)
        else:
            weights = linen.MultiHeadAttention(2).init(jax.random.key(0), x)["params"]
            apply = lambda w: linen.MultiHeadAttention(2, dtype=jnp.bfloat16, **options).apply(
                {"params": w}, x
            )
        output, pull_back = jax.vjp(jax.jit(apply), weights)
        (gradients,) = pull_back(jnp.asarray(x))
        return output, [
            jax.tree.leaves(gradients[name]["kernel"]) for name in ("query", "key", "value", "out")
        ]

    assert_alike(output_and_gradients(**ours), output_and_gradients(), roundings=6)
