"""The loss on the kernels, with its two ways to a gradient."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jax_cluster._ops.loss.chunks import can_save, cross_entropy
from jax_cluster._ops.loss.operands import FirstChunk, Operands, Options, Parameters, Results, Tokens
from jax_cluster._ops.matmul.operands import FLOAT32
from jax_cluster._runtime.launch import Launch, has_explicit_axes, has_several_auto_devices
from jax_cluster._runtime.transforms.sharding import sharded_like
from jax_cluster._runtime.transforms.signature import AxesTable
from jax_cluster._runtime.types import PyTree

_TOKEN = "batch group row"
_TOKENS = dict.fromkeys(Tokens._fields, _TOKEN)
_FIRST_CHUNK = dict.fromkeys(FirstChunk._fields, "batch saved") | {"exponentials": "batch word saved"}


def _parameter_axes(options: Options) -> AxesTable:
    """The vocabulary is the contracted axis: devices that share it out add up their parts themselves."""
    w = "batch contracted model" if options.transpose_w else "batch model contracted"
    return {"x": f"{_TOKEN} model", "w": w, "bias": "batch contracted"}


def _operand_axes(x: Operands, options: Options) -> AxesTable:
    return {
        "parameters": _parameter_axes(options),
        "labels": _TOKEN,
        "vocabulary_numbers": "batch contracted",
        "cotangents": _TOKENS,
        "first_chunk": _FIRST_CHUNK,
    }


def _on_auto_mesh(x: Operands, options: Options) -> Results | None:
    """Each device has chunks of its own, so the backward pass does without the saved one.

    Where tracing did not show the mesh, that is promised already. Then a launch of its own makes it, which XLA drops
    unless it leaves the program.
    """
    if options.saves:
        divided = _LAUNCH(x, dataclasses.replace(options, saves=False))
        return divided._replace(first_chunk=_UNDIVIDED(x, options).first_chunk)
    return x.first_chunk and _LAUNCH(x._replace(first_chunk=None), options)


_LAUNCH: Launch[Operands, Options, Results] = Launch(
    kernel=cross_entropy,
    definition=cross_entropy,  # Its launches are their definitions off a GPU.
    operand_axes=_operand_axes,
    result_axes=lambda x, options: {
        "tokens": _TOKENS,
        "gradients": _parameter_axes(options),
        "first_chunk": _FIRST_CHUNK,
    },
    anchors=("w",),
    across_devices=cross_entropy,
    on_auto_mesh=_on_auto_mesh,
)
_UNDIVIDED = dataclasses.replace(
    _LAUNCH,
    on_auto_mesh=lambda x, options: None,
    units=lambda x, options: {
        "group": x.labels.shape[1],
        "row": x.labels.shape[2],
        "contracted": options.vocabulary,
    },
)


def _run(
    parameters: Parameters,
    labels: jax.Array,
    options: Options,
    d: Tokens | None = None,
    first_chunk: FirstChunk | None = None,
) -> Results:
    numbers = jnp.arange(options.vocabulary, dtype=jnp.int32)[None]
    tokens, gradients, saved = _LAUNCH(Operands(parameters, labels, numbers, d, first_chunk), options)
    return Results(
        sharded_like(tokens, Tokens(labels, labels)), gradients and sharded_like(gradients, parameters), saved
    )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Wanted:
    """The name and the dtype of each parameter that is being differentiated."""

    dtypes: tuple[tuple[str, np.dtype], ...]

    @classmethod
    def of(cls, primals: PyTree) -> "_Wanted":
        return cls(tuple((name, x.value.dtype) for name, x in primals._asdict().items() if x and x.perturbed))

    def asked(self, options: Options, d_x_dtype: np.dtype) -> Options:
        return dataclasses.replace(options, wanted=frozenset(dict(self.dtypes)), d_x_dtype=d_x_dtype)

    def rounded(self, gradients: Parameters | None, factor: float | jax.Array = 1) -> Parameters:
        found = {name: (getattr(gradients, name) * factor).astype(dtype) for name, dtype in self.dtypes}
        return Parameters._make(map(found.get, Parameters._fields))


def _values(primals: PyTree) -> Parameters:
    return Parameters._make(x and x.value for x in primals)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def per_token(parameters: Parameters, labels: jax.Array, options: Options) -> Tokens:
    """Its cotangents are not known beforehand, so the backward pass computes most logits again."""
    return _run(parameters, labels, options).tokens


_SavedOperands = tuple[_Wanted, Parameters, jax.Array, FirstChunk | None]


def _per_token_forward(primals: PyTree, labels: PyTree, options: Options) -> tuple[Tokens, _SavedOperands]:
    parameters, wanted = _values(primals), _Wanted.of(primals)
    operands = parameters, labels.value
    is_divided = has_explicit_axes(operands) or has_several_auto_devices(operands)
    saves = bool(wanted.dtypes) and not is_divided and can_save(parameters.w, options)
    tokens, _, first_chunk = _run(*operands, dataclasses.replace(options, saves=saves))
    return tokens, (wanted, *operands, first_chunk)


def _per_token_backward(options: Options, saved: _SavedOperands, d: Tokens) -> tuple[Parameters, None]:
    wanted, parameters, labels, first_chunk = saved
    d = Tokens._make(jnp.zeros_like(labels, FLOAT32) if isinstance(y, SymbolicZero) else y for y in d)
    return wanted.rounded(
        _run(parameters, labels, wanted.asked(options, parameters.x.dtype), d, first_chunk).gradients
    ), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def total(parameters: Parameters, labels: jax.Array, weights: jax.Array, options: Options) -> jax.Array:
    """The weighted sum of the losses. The forward pass makes its gradients, which its cotangent only scales."""
    return (_run(parameters, labels, options).tokens.loss * weights).sum()


_SavedGradients = tuple[_Wanted, Parameters | None, jax.Array]


def _total_forward(
    primals: PyTree, labels: PyTree, weights: PyTree, options: Options
) -> tuple[jax.Array, _SavedGradients]:
    parameters, wanted, weights = _values(primals), _Wanted.of(primals), weights.value
    # In float16 a gradient could underflow before the cotangent, a loss scale, reaches it.
    options = wanted.asked(options, FLOAT32 if parameters.x.dtype == jnp.float16 else parameters.x.dtype)
    d = Tokens(weights, jnp.zeros_like(weights)) if wanted.dtypes else None
    tokens, gradients, _ = _run(parameters, labels.value, options, d)
    return (tokens.loss * weights).sum(), (wanted, gradients, tokens.loss)


def _total_backward(
    options: Options, saved: _SavedGradients, d: jax.Array
) -> tuple[Parameters, None, jax.Array]:
    wanted, gradients, losses = saved
    d = jnp.float32(0) if isinstance(d, SymbolicZero) else d
    return wanted.rounded(jax.tree.map(lambda y: y.astype(FLOAT32), gradients), d), None, losses * d


per_token.defvjp(_per_token_forward, _per_token_backward, symbolic_zeros=True)
total.defvjp(_total_forward, _total_backward, symbolic_zeros=True)
