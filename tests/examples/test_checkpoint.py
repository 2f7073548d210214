"""Checkpoints in Hugging Face's format give the logits of a NumPy model that reads the same tensors."""

import json

import checkpoint
import jax
import jax.numpy as jnp
import llama
import numpy as np
import operations
import pytest
import safetensors.numpy

pytestmark = pytest.mark.usefixtures("exact_float32")

SETTINGS = {
    "model_type": "llama",
    "vocab_size": 20,
    "num_hidden_layers": 2,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-2,
    "rope_theta": 100.0,
}
# With these, the eight frequencies fall on both sides of the band and inside it.
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def random_tensors(tied=False):
    layer = {
        "input_layernorm": (24,),
        "self_attn.q_proj": (64, 24),
        "self_attn.k_proj": (32, 24),
        "self_attn.v_proj": (32, 24),
        "self_attn.o_proj": (24, 64),
        "post_attention_layernorm": (24,),
        "mlp.gate_proj": (40, 24),
        "mlp.up_proj": (40, 24),
        "mlp.down_proj": (24, 40),
    }
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (20, 24), "model.norm": (24,)} | ({} if tied else {"lm_head": (20, 24)})
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.25, shape).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }


def save(folder, settings, tensors, shards=1):
    (folder / "config.json").write_text(json.dumps(settings))
    if shards == 1:
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
        return
    weight_map = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for file in set(weight_map.values()):
        safetensors.numpy.save_file(
            {n: x for n, x in tensors.items() if weight_map[n] == file}, folder / file
        )


def llama3_frequency(frequency):
    wavelength = 2 * np.pi / frequency
    if wavelength < 64 / 4:
        return frequency
    if wavelength > 64:
        return frequency / 8
    smooth = (64 / wavelength - 1) / (4 - 1)
    return (1 - smooth) * frequency / 8 + smooth * frequency


def numpy_logits(tensors, tokens, scaled):
    w = {name.removesuffix(".weight"): x.astype(np.float64) for name, x in tensors.items()}
    frequencies = [100.0 ** (-i / 8) for i in range(8)]
    frequencies = list(map(llama3_frequency, frequencies)) if scaled else frequencies
    phases = np.exp(1j * np.outer(range(len(tokens)), frequencies))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-2) * w[name]

    def head(x, n):
        return x[:, 16 * n : 16 * (n + 1)]

    def rotated(x):
        return (x[:, :8] + 1j * x[:, 8:]) * phases

    x = w["model.embed_tokens"][tokens]
    for layer in ("model.layers.0.", "model.layers.1."):
        q, k, v = (norm(x, layer + "input_layernorm") @ w[f"{layer}self_attn.{n}_proj"].T for n in "qkv")
        heads = []
        for n in range(4):
            p = np.tril(np.exp((rotated(head(q, n)) @ rotated(head(k, n // 2)).conj().T).real / 4))
            heads.append(p / p.sum(-1, keepdims=True) @ head(v, n // 2))
        x = x + np.hstack(heads) @ w[layer + "self_attn.o_proj"].T
        normed = norm(x, layer + "post_attention_layernorm")
        gate, up = (normed @ w[f"{layer}mlp.{n}_proj"].T for n in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[layer + "mlp.down_proj"].T
    return norm(x, "model.norm") @ w.get("lm_head", w["model.embed_tokens"]).T


@pytest.mark.parametrize(
    ("settings", "shards", "scaled"),
    [
        ({"tie_word_embeddings": True, "rope_scaling": None}, 1, False),
        ({"rope_scaling": LLAMA3}, 3, True),
        ({"rope_theta": 1.0, "rope_parameters": LLAMA3 | {"rope_theta": 100.0}}, 1, True),
    ],
)
def test_logits(tmp_path, settings, shards, scaled):
    tensors = random_tensors(tied=settings.get("tie_word_embeddings", False))
    save(tmp_path, SETTINGS | settings, tensors, shards)
    config = checkpoint.read_config(checkpoint.locate(str(tmp_path)))
    weights = checkpoint.read_weights(tmp_path, config, jnp.float32)
    tokens = np.random.default_rng(1).integers(20, size=30)
    logits = jax.jit(llama.Llama(config, operations.Cluster("xla")).logits)(weights, tokens[None])
    np.testing.assert_allclose(logits[0], numpy_logits(tensors, tokens, scaled), atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'; only 'llama' or 'mistral'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"sliding_window": 4096}, "sliding_window=4096"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type='linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks the setting 'factor'"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"intermediate_size": 8}, r"gate weights have shape \(2, 24, 40\)"),
        ({}, "has no tokenizer.json"),
    ],
)
def test_refusals(tmp_path, settings, message):
    save(tmp_path, SETTINGS | settings, random_tensors())
    with pytest.raises(checkpoint.CheckpointError, match=message):
        checkpoint.load(str(tmp_path), jnp.float32)
