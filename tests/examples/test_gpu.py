"""The kernels inside a model: each call on real activations, and the whole architecture end to end."""

import dataclasses
import functools

import checkpoint
import jax
import jax.numpy as jnp
import llama
import numpy as np
import operations
import pytest
import serving
from beam_search import beam_search
from speculative import speculate
from train import train

import jax_cluster
from tests.examples.models import PROMPT, answers, real_folder
from tests.ops.attention import oracle
from tests.support.accuracy import assert_accurate

pytestmark = pytest.mark.gpu

KERNELS = operations.Cluster("kernel")
PLAIN = operations.Plain()
REAL_LAYERS = 3
CALLS_OF_A_LAYER = ["qkv", "attention", "out", "mlp"]


class Recorder:
    """Plain operations that keep their arguments. The gradient of a nudge is that call's cotangent."""

    def __init__(self, nudges=None):
        self.nudges, self.arguments, self.outputs = nudges, [], []

    loss = operations.Plain.loss  # Its product is recorded, as `linear`.

    def __getattr__(self, name):
        def call(*arguments, **options):
            output = getattr(PLAIN, name)(*arguments, **options)
            if self.nudges:
                output += self.nudges[len(self.outputs)]
            self.arguments.append(arguments)
            self.outputs.append(output)
            return output

        return call


@functools.cache
def real_calls():
    """For each kind of call in the first real layers, each one's arguments and cotangent on a real prompt."""
    folder = real_folder()
    config = dataclasses.replace(checkpoint.read_config(folder), layers=REAL_LAYERS)
    weights = checkpoint.read_weights(folder, config, jnp.bfloat16)
    tokens = np.array([checkpoint.Tokenizer(folder).encode_chat(PROMPT)])

    def run(nudges, weights):
        layers = [jax.tree.map(lambda x: x[i], weights["layers"]) for i in range(REAL_LAYERS)]
        recorder = Recorder(nudges)
        return llama.Llama(config, recorder).loss(weights | {"layers": layers}, tokens), recorder

    def loss_and_arguments(nudges, weights):
        loss, recorder = run(nudges, weights)
        return loss, recorder.arguments

    nudges = [np.zeros(x.shape, x.dtype) for x in jax.eval_shape(lambda w: run(None, w)[1].outputs, weights)]
    cotangents, arguments = jax.jit(jax.grad(loss_and_arguments, has_aux=True))(nudges, weights)
    calls = {}
    for kind, *call in zip([*CALLS_OF_A_LAYER * REAL_LAYERS, "head"], arguments, cotangents, strict=True):
        calls.setdefault(kind, []).append(jax.device_get(call))
    return calls


def with_gradients(fn):
    @jax.jit
    def run(arguments, cotangent):
        output, pullback = jax.vjp(fn, *arguments)
        return output, *pullback(cotangent)

    return run


def attention_references(query, key, value, **more):
    return oracle.exact_and_plain(jnp.bfloat16, query=query, key=key, value=value, is_causal=True, **more)


@pytest.mark.parametrize("kind", ["qkv", "out", "mlp", "head"])
def test_real_products(kind):
    ours, plain = (
        with_gradients(o.mlp if kind == "mlp" else functools.partial(o.linear, transposed=kind == "head"))
        for o in (KERNELS, PLAIN)
    )
    for layer, call in enumerate(real_calls()[kind]):
        with jax.enable_x64():
            exact = jax.device_get(plain(*jax.tree.map(lambda x: x.astype(np.float64), call)))
        for i, results in enumerate(zip(ours(*call), exact, plain(*call), strict=True)):
            assert_accurate(*results, what=f"layer {layer}, " + (f"gradient {i}" if i else "output"))


def test_real_attention():
    ours = with_gradients(KERNELS.attention)
    for layer, (arguments, cotangent) in enumerate(real_calls()["attention"]):
        results = ours(arguments, cotangent)
        # See `test_rounding_the_output_alone_breaks_the_rule_on_keys_with_a_common_part`.
        exact, plain = attention_references(*arguments, d_output=cotangent, returned=results[0])
        for name, result in zip(["output", "query", "key", "value"], results, strict=True):
            assert_accurate(result, exact[name], plain[name], rows=1, what=f"layer {layer}, {name}")


def test_real_decode():
    """Every token is decoded as a sequence of its own, over the same shuffled pages."""
    calls = real_calls()["attention"]
    _, T, K, H = calls[0][0][1].shape
    table = np.random.default_rng(0).permutation(-(-T // 16))[None]
    cache = jax_cluster.KVCache.zeros(table.size, 16, K, H, jnp.bfloat16, layers=REAL_LAYERS)

    @jax.jit
    def decode(q, k, v, cache, layer):
        cache = cache.append(k, v, np.arange(T)[None], table, layer=layer)
        lengths, tables = np.arange(1, T + 1), table.repeat(T, axis=0)
        output = jax_cluster.decode_attention(
            q[0], cache, lengths, tables, layer=layer, implementation=KERNELS.implementation
        )
        return output[None], cache

    for layer, (arguments, _) in enumerate(calls):
        output, cache = decode(*arguments, cache, layer)
        exact, plain = attention_references(*arguments)
        assert_accurate(output, exact["output"], plain["output"], rows=1, what=f"layer {layer}")


CONFIG = llama.SMOLLM2_135M
PROMPTS = [np.random.default_rng(n).integers(CONFIG.vocabulary, size=n).tolist() for n in (5, 32, 70, 131)]
MAX_TOKENS = 20


@functools.cache
def random_weights():
    return llama.random_weights(CONFIG, jnp.bfloat16)


def server(**options):
    return serving.Server(llama.Llama(CONFIG, KERNELS), random_weights(), MAX_TOKENS, **options)


@functools.partial(jax.jit, static_argnames="dtype")
def _plain_logits(weights, tokens, positions, dtype):
    with jax.default_matmul_precision("highest" if dtype == jnp.float32 else None):
        logits = llama.Llama(CONFIG, PLAIN).logits(jax.tree.map(lambda x: x.astype(dtype), weights), tokens)
    return jnp.take_along_axis(logits, positions[..., None], axis=1).astype(jnp.float32)


def logits_without_cache(generated):
    """The `[B, MAX_TOKENS, V]` logits from which `generated` was chosen, in float32 and in plain bfloat16."""
    texts = [prompt + answer for prompt, answer in zip(PROMPTS, generated, strict=True)]
    tokens = serving.padded(texts, max(map(len, texts)))
    positions = serving.lengths_of(PROMPTS)[:, None] - 1 + np.arange(MAX_TOKENS)
    return [
        np.asarray(_plain_logits(random_weights(), tokens, positions, t)) for t in (jnp.float32, jnp.bfloat16)
    ]


def assert_nearly_greedy(generated, rank=1, coarseness=1):
    """Each token is among the `rank` likeliest, as far as two logits that meet the accuracy rule can tell."""
    exact, plain = logits_without_cache(generated)
    chosen = np.take_along_axis(exact, np.array(generated)[..., None], axis=-1)[..., 0]
    shortfall = np.partition(exact, -rank, axis=-1)[..., -rank] - chosen
    assert shortfall.max() <= 2 * 2 * coarseness * np.abs(plain - exact).max() < exact.max(axis=-1).min()


def test_whole_model_generates(monkeypatch):
    decoded = []
    decode = serving.Server.decode

    def recording(*arguments):
        logits, cache = decode(*arguments)
        decoded.append(np.asarray(logits))
        return logits, cache

    monkeypatch.setattr(serving.Server, "decode", recording)
    generated = answers(serving.greedy(server(), PROMPTS))
    exact, plain = logits_without_cache(generated)
    assert_accurate(np.concatenate(decoded, axis=1), exact[:, 1:], plain[:, 1:], what="logits")
    assert_nearly_greedy(generated)


def test_whole_model_speculates():
    assert_nearly_greedy(answers(speculate(server(), PROMPTS, 3)))


def test_whole_model_searches_beams():
    assert_nearly_greedy(answers(beam_search(server(), PROMPTS, 2)), rank=2)


def test_whole_model_generates_from_a_float8_cache():
    assert_nearly_greedy(answers(serving.greedy(server(float8_cache=True), PROMPTS)), coarseness=2)


WITH_EXPERTS = dataclasses.replace(CONFIG, layers=4, mlp_width=256, experts=llama.Experts(16, 4))


@pytest.mark.parametrize("config", [CONFIG, WITH_EXPERTS], ids=["dense", "experts"])
def test_whole_model_trains(config):
    tokens = np.random.default_rng(0).integers(config.vocabulary, size=(2, 129))
    ours, plain = (
        list(
            train(
                llama.Llama(config, o),
                llama.random_weights(config, jnp.float32),
                [tokens] * 6,
                jnp.bfloat16,
                1e-4,
            )
        )
        for o in (KERNELS, PLAIN)
    )
    fall = plain[0] - plain[-1]
    assert fall > 1
    np.testing.assert_allclose(ours, plain, rtol=0, atol=0.02 * fall)
