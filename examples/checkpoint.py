"""Reads a model in Hugging Face's format: its configuration, weights and tokenizer."""

import contextlib
import dataclasses
import json
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import layouts
import llama
import numpy as np
import safetensors
import weight_formats
from jax.typing import DTypeLike

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Or the import says that PyTorch is missing.
import transformers

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FILES = [
    "*config.json",
    "model*.safetensors*",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "*.jinja",
]
# The library would fill these in from a 7B model, which random weights would then allocate.
_SIZES = ["vocab_size", "num_hidden_layers", "hidden_size", "num_attention_heads"]
# The values of each setting that `llama.py` implements. A missing setting has the first.
_SUPPORTED = {
    "model_type": ("llama", "mistral", "granitemoe", "mixtral", "qwen3_moe"),
    "hidden_act": ("silu",),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "sliding_window": (None,),
    "quantization_config": (None,),
    "rope_type": ("default", "llama3"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    # These two put dense layers among those with experts.
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
}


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
    path = _existing(folder / "config.json")
    with _reading(path):
        stored = {"model_type": "llama"} | transformers.PreTrainedConfig.get_config_dict(folder)[0]
        _check_supported({"model_type": stored["model_type"]})
        mlp_width = "moe_intermediate_size" if stored["model_type"] == "qwen3_moe" else "intermediate_size"
        for name in [*_SIZES, mlp_width]:
            if name not in stored:
                raise CheckpointError(f"{path} lacks the setting {name!r}")
        config = transformers.AutoConfig.for_model(**stored)
        rope = config.rope_parameters
        _check_supported(config.to_dict() | rope)
        scaling = None
        if rope["rope_type"] == "llama3":
            scaling = llama.RopeScaling(
                *(rope[field.name] for field in dataclasses.fields(llama.RopeScaling))
            )
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return llama.Config(
            vocabulary=config.vocab_size,
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            mlp_width=getattr(config, mlp_width),
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            tied_embeddings=config.tie_word_embeddings,
            norm_epsilon=config.rms_norm_eps,
            rope_theta=float(rope["rope_theta"]),
            rope_scaling=scaling,
            experts=_experts(config),
            head_norms=config.model_type == "qwen3_moe",
            multipliers=_multipliers(config, head_dim),
        )


def _experts(config: transformers.PreTrainedConfig) -> llama.Experts | None:
    if config.model_type in ("llama", "mistral"):
        return None
    count_name = "num_experts" if config.model_type == "qwen3_moe" else "num_local_experts"
    count, per_token = _positive(config, count_name), _positive(config, "num_experts_per_tok")
    if per_token > count:
        raise CheckpointError(f"the model has num_experts_per_tok={per_token}, but only {count_name}={count}")
    return llama.Experts(count, per_token, config.model_type != "qwen3_moe" or config.norm_topk_prob)


def _multipliers(config: transformers.PreTrainedConfig, head_dim: int) -> llama.Multipliers:
    if config.model_type != "granitemoe":
        return llama.Multipliers()
    return llama.Multipliers(
        embedding=_positive(config, "embedding_multiplier"),
        query=_positive(config, "attention_multiplier") * head_dim**0.5,  # It replaces the usual scale.
        residual=_positive(config, "residual_multiplier"),
        logits=1 / _positive(config, "logits_scaling"),
    )


def _positive(config: transformers.PreTrainedConfig, name: str) -> Any:
    if (value := getattr(config, name)) is None or value <= 0:
        raise CheckpointError(f"the model has {name}={value}; only a positive number is supported")
    return value


def read_weights(
    folder: pathlib.Path, config: llama.Config, dtype: DTypeLike, *, stack: llama.Stack | None = None
) -> llama.Weights:
    """The first `config.layers` layers, stacked, from one safetensors file or from shards.

    As in `transformers`, a tied model may store either table, and keeps both if they differ.
    Given `stack`, the layers are read singly, and it stacks them.
    """
    file_of = {}
    for path in _weight_files(folder):
        with _reading(path):
            file = safetensors.safe_open(_existing(path), "numpy")
        file_of |= dict.fromkeys(file.keys(), file)

    def read(name: str) -> np.ndarray:
        if name not in file_of:
            raise CheckpointError(f"the checkpoint in {folder} lacks {name}")
        return file_of[name].get_tensor(name)

    def checked(name: str, array: np.ndarray, shape: tuple[int, ...]) -> jax.Array:
        if array.shape != shape:
            raise CheckpointError(f"the {name} weights have shape {array.shape}; config.json implies {shape}")
        return jnp.asarray(array, dtype)

    def stacked(name: str, shape: tuple[int, ...]) -> Any:
        arrays = (layout.array(name, i) for i in range(config.layers))
        if stack:
            return stack(name, (checked(name, array, shape[1:]) for array in arrays))
        return checked(name, np.stack(list(arrays)), shape)

    shapes = llama.weight_shapes(config)
    layout = layouts.Layout(config, file_of.keys(), read)
    layers = {name: stacked(name, shape) for name, shape in shapes.pop("layers").items()}
    tensors = dict(layouts.OUTSIDE_LAYERS)
    if config.tied_embeddings and tensors["head"] in file_of:
        if tensors["embedding"] not in file_of:
            tensors["embedding"] = tensors["head"]
        elif not np.array_equal(read(tensors["head"]), read(tensors["embedding"])):
            shapes["head"] = shapes["embedding"]
    others = {name: checked(name, read(tensors[name]), shape) for name, shape in shapes.items()}
    return others | {"layers": layers}


class Tokenizer:
    """Given the model's `vocabulary`, refuses a token beyond it, whose index JAX would clamp."""

    def __init__(self, folder: pathlib.Path, vocabulary: int | None = None) -> None:
        self._folder, self._vocabulary = folder, vocabulary
        _existing(folder / "tokenizer.json")
        with _reading(f"the tokenizer's files in {folder}"):
            # AutoTokenizer would replace the saved pipeline with that of the class which the files name.
            # SmolLM2 would lose its splitting of digits.
            self._tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        name = "generation_config.json" if (folder / "generation_config.json").exists() else "config.json"
        with _reading(folder / name):
            stop = transformers.GenerationConfig.from_pretrained(folder, name).eos_token_id
        self.stop_tokens = frozenset(np.ravel(stop).tolist()) - {None}

    def encode(self, text: str) -> list[int]:
        return self._checked(self._tokenizer.encode(text, verbose=False))  # A training text may be long.

    def encode_chat(self, message: str) -> list[int]:
        """A user's message in the model's chat template, if it has one."""
        if not self._tokenizer.chat_template:
            return self.encode(message)
        with _reading(f"the chat template in {self._folder}"):
            tokens = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": message}], add_generation_prompt=True, return_dict=False
            )
        return self._checked(tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        # The clean-up removes spaces that streaming has already printed.
        return self._tokenizer.decode(
            list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def _checked(self, tokens: list[int]) -> list[int]:
        if self._vocabulary is not None and (last := max(tokens, default=0)) >= self._vocabulary:
            raise CheckpointError(
                f"the tokenizer gives {self._tokenizer.convert_ids_to_tokens(last)!r} the number {last}, "
                f"and the model has vocab_size={self._vocabulary}"
            )
        return tokens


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
    model: str,
    dtype: DTypeLike,
    *,
    random_weights: bool = False,
    quantize: weight_formats.Format | None = None,
) -> tuple[llama.Config, llama.Weights, Tokenizer | ByteTokenizer]:
    """With `random_weights` only the configuration is read, and the default model's needs no download.

    With `quantize`, each matrix of each layer is quantised as it is read.
    """
    stack = quantize.stack if quantize else None
    if random_weights:
        config = (
            llama.SMOLLM2_135M if model == DEFAULT_MODEL else read_config(locate(model, config_only=True))
        )
        return config, llama.random_weights(config, dtype, stack=stack), ByteTokenizer(config.vocabulary)
    config = read_config(locate(model, config_only=True))  # Refuses a model before downloading its weights.
    folder = locate(model)
    tokenizer = Tokenizer(folder, config.vocabulary)
    weights = read_weights(folder, config, dtype, stack=stack)
    return dataclasses.replace(config, tied_embeddings="head" not in weights), weights, tokenizer


def _check_supported(settings: dict[str, Any]) -> None:
    for name, supported in _SUPPORTED.items():
        if settings.get(name, supported[0]) not in supported:
            choices = " or ".join(map(repr, supported))
            raise CheckpointError(f"the model has {name}={settings[name]!r}; only {choices} is supported")


def _weight_files(folder: pathlib.Path) -> set[pathlib.Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return {whole}
    with _reading(index):
        return {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}


def _existing(path: pathlib.Path) -> pathlib.Path:
    if not path.exists():
        raise CheckpointError(f"{path.parent} has no {path.name}")
    return path


@contextlib.contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # The libraries' errors share no base class; `tokenizers` raises this one.
        raise CheckpointError(f"cannot read {what}: {type(error).__name__}: {error}") from error
