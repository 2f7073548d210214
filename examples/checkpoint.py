"""Reads a model in Hugging Face's format: its configuration, weights and tokenizer."""

import dataclasses
import datetime
import json
import pathlib
from collections.abc import Sequence
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import jinja2.sandbox
import llama
import numpy as np
import safetensors
import tokenizers
from jax.typing import DTypeLike

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FILES = ["*config.json", "model*.safetensors*", "tokenizer.json", "chat_template.jinja"]
# The values of each setting that `llama.py` implements. A missing setting has the first.
_SUPPORTED = {
    "model_type": ("llama", "mistral"),
    "hidden_act": ("silu",),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "sliding_window": (None,),
    "quantization_config": (None,),
    "rope_type": ("default", "llama3"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
}
# Each of our arrays joins these of the checkpoint's.
_LAYER_NAMES = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate": ["mlp.gate_proj"],
    "up": ["mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
_OTHER_NAMES = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}


class CheckpointError(ValueError):
    """The model is missing, incomplete or of a kind that `llama.py` does not implement."""


def locate(model: str, *, config_only: bool = False) -> pathlib.Path:
    """The folder `model`, or the download of the Hugging Face model of that name."""
    if pathlib.Path(model).is_dir():
        return pathlib.Path(model)
    files = ["config.json"] if config_only else _FILES
    try:
        return pathlib.Path(huggingface_hub.snapshot_download(model, allow_patterns=files))
    except Exception as error:  # The hub's errors share no base class with those of its HTTP client.
        raise CheckpointError(f"{model!r} is not a folder, and downloading it failed: {error}") from error


def read_config(folder: pathlib.Path) -> llama.Config:
    settings = json.loads(_existing(folder / "config.json").read_text(encoding="utf-8"))
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    settings |= {"rope_type": rope.get("type", "default")} | rope
    for name, supported in _SUPPORTED.items():
        if settings.get(name, supported[0]) not in supported:
            choices = " or ".join(map(repr, supported))
            raise CheckpointError(f"the model has {name}={settings[name]!r}; only {choices} is supported")
    try:
        scaling = None
        if settings["rope_type"] == "llama3":
            scaling = llama.RopeScaling(
                *(rope[field.name] for field in dataclasses.fields(llama.RopeScaling))
            )
        heads = settings["num_attention_heads"]
        return llama.Config(
            vocabulary=settings["vocab_size"],
            layers=settings["num_hidden_layers"],
            width=settings["hidden_size"],
            mlp_width=settings["intermediate_size"],
            heads=heads,
            kv_heads=settings.get("num_key_value_heads") or heads,
            head_dim=settings.get("head_dim") or settings["hidden_size"] // heads,
            tied_embeddings=settings.get("tie_word_embeddings", False),
            norm_epsilon=settings.get("rms_norm_eps", 1e-6),
            rope_theta=float(settings.get("rope_theta", 10_000)),
            rope_scaling=scaling,
        )
    except KeyError as error:
        raise CheckpointError(f"{folder / 'config.json'} lacks the setting {error}") from None


def read_weights(folder: pathlib.Path, config: llama.Config, dtype: DTypeLike) -> llama.Weights:
    """The first `config.layers` layers, stacked, from one safetensors file or from shards."""
    shards = set(_optional_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    files = [
        safetensors.safe_open(_existing(folder / name), "numpy") for name in shards or ["model.safetensors"]
    ]
    file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)

    def read(module: str) -> np.ndarray:
        name = f"{module}.weight"
        if name not in file_of:
            raise CheckpointError(f"the checkpoint in {folder} lacks {name}")
        return file_of[name].get_tensor(name)

    def joined(layer: int, modules: list[str]) -> np.ndarray:
        return np.concatenate([read(f"model.layers.{layer}.{module}") for module in modules]).T

    def checked(name: str, array: np.ndarray, shape: tuple[int, ...]) -> jax.Array:
        if array.shape != shape:
            raise CheckpointError(f"the {name} weights have shape {array.shape}; config.json implies {shape}")
        return jnp.asarray(array, dtype)

    shapes = llama.weight_shapes(config)
    layers = {
        name: checked(name, np.stack([joined(i, _LAYER_NAMES[name]) for i in range(config.layers)]), shape)
        for name, shape in shapes.pop("layers").items()
    }
    others = {name: checked(name, read(_OTHER_NAMES[name]), shape) for name, shape in shapes.items()}
    return others | {"layers": layers}


class Tokenizer:
    def __init__(self, folder: pathlib.Path) -> None:
        tokenizer = tokenizers.Tokenizer.from_file(str(_existing(folder / "tokenizer.json")))
        # Version 1 of the library encodes only after compiling; earlier ones have no such step.
        self._tokenizer: Any = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self._settings = _optional_json(folder / "tokenizer_config.json")
        if (path := folder / "chat_template.jinja").exists():
            self._settings["chat_template"] = path.read_text(encoding="utf-8")
        settings = _optional_json(folder / "config.json") | _optional_json(folder / "generation_config.json")
        self.stop_tokens = frozenset(np.ravel(settings.get("eos_token_id", [])).tolist()) - {None}

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def encode_chat(self, message: str) -> list[int]:
        """A user's message in the model's chat template, if it has one."""
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if not template:
            return self.encode(message)
        special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token")
        }
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        text = environment.from_string(template).render(
            messages=[{"role": "user", "content": message}],
            add_generation_prompt=True,
            strftime_now=datetime.datetime.now().strftime,
            **special_tokens,
        )
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))


@dataclasses.dataclass(frozen=True)
class ByteTokenizer:
    """For random weights, whose output means nothing: reads bytes and prints token numbers."""

    vocabulary: int
    stop_tokens: frozenset[int] = frozenset()

    def encode(self, text: str) -> list[int]:
        return [byte % self.vocabulary for byte in text.encode()]

    encode_chat = encode

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(map(str, tokens))


def load(
    model: str, dtype: DTypeLike, *, random_weights: bool = False
) -> tuple[llama.Config, llama.Weights, Tokenizer | ByteTokenizer]:
    """With `random_weights` only the configuration is read, and the default model's needs no download."""
    if random_weights:
        config = (
            llama.SMOLLM2_135M if model == DEFAULT_MODEL else read_config(locate(model, config_only=True))
        )
        return config, llama.random_weights(config, dtype), ByteTokenizer(config.vocabulary)
    config = read_config(locate(model, config_only=True))  # Refuses a model before downloading its weights.
    folder = locate(model)
    return config, read_weights(folder, config, dtype), Tokenizer(folder)


def _existing(path: pathlib.Path) -> pathlib.Path:
    if not path.exists():
        raise CheckpointError(f"{path.parent} has no {path.name}")
    return path


def _optional_json(path: pathlib.Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
