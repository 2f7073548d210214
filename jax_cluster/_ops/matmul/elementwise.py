"""Turns an activation into a flat list of elementwise operations that the kernel can run on its registers."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import ArrayLike

from jax_cluster._runtime import jax_internals
from jax_cluster._runtime.promotion import standard_promotion

_GELU_SLOPE = math.sqrt(2 / math.pi)


def _times_half_plus_tanh(x: jax.Array, argument: jax.Array) -> jax.Array:
    return 0.5 * x + 0.5 * x * jnp.tanh(argument)


# The activations that can be asked for by name. Each has its definition, and the form that the kernel runs: the
# same function, here with one special-function instruction and no division.
_FORMS: dict[str, tuple[Callable[..., jax.Array], Callable[..., jax.Array]]] = {
    "relu": (jax.nn.relu, jax.nn.relu),
    "gelu": (
        jax.nn.gelu,
        lambda x: _times_half_plus_tanh(x, x * (_GELU_SLOPE + 0.044715 * _GELU_SLOPE * (x * x))),
    ),
    "silu": (jax.nn.silu, lambda x: _times_half_plus_tanh(x, 0.5 * x)),
}
NAMED = {name: definition for name, (definition, _) in _FORMS.items()}
# Their derivatives jump nowhere but at 0, so rounding cannot carry an argument across a jump.
_TOLERATE_ROUNDING = {"relu", "gelu", "silu"}


def _log1p(x: jax.Array) -> jax.Array:
    """The second term makes up for the rounding of 1 + x, which would lose a small x."""
    rounded = 1 + x
    return jnp.log(rounded) + jnp.where(jnp.abs(x) < 0.5, (x - (rounded - 1)) / rounded, 0)


def _expm1(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) < 0.5, jnp.tanh(0.5 * x) * (jnp.exp(x) + 1), jnp.exp(x) - 1)


def _integer_pow(x: jax.Array, y: int) -> jax.Array:
    power = lax.integer_pow(x, abs(y)) if abs(y) > 1 else x
    return power if y > 0 else 1 / power


_NATIVE = "add sub mul div neg abs sign max min square sqrt rsqrt exp exp2 log tanh logistic erf sin cos"
_NATIVE += " eq ne lt le gt ge"
# By the name of the JAX primitive. Those that Mosaic GPU lacks are written in terms of others.
_RULES: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(lax, name) for name in _NATIVE.split()},
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "not": lax.bitwise_not,
    "add_any": lax.add,
    "integer_pow": _integer_pow,
    "convert_element_type": lambda x, new_dtype: x != 0 if new_dtype == jnp.bool_ else x.astype(new_dtype),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "select_n": lambda which, no, yes: jnp.where(which, yes, no),
    "erfc": lambda x: 1 - lax.erf(x),
    "one_minus_square": lambda x: (1 + x) * (1 - x),  # In the derivative of tanh.
    "log1p": _log1p,
    "expm1": _expm1,
}
_INTEGER_RULES: dict[str, Callable[..., jax.Array]] = {  # For `flattened`.
    "rem": lax.rem,
    "xor": lax.bitwise_xor,
    **{name: getattr(lax, name) for name in ("shift_left", "shift_right_arithmetic")},
}
_PARAMETER = {"integer_pow": "y", "convert_element_type": "new_dtype"}
_IDENTITIES = {"stop_gradient", "copy", "name", "pvary"}
# A mesh adds them, even for scalars.
_SHAPING = {
    "reduce_sum",
    "broadcast_in_dim",
    "reshape",
    "reshard",
    "psum_invariant",
}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
_DTYPES = {jnp.dtype(dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.float16, jnp.bool_)}
_INT32 = jnp.dtype(jnp.int32)
_TRACED_SHAPE = (64, 8)


class Constant(NamedTuple):
    value: float
    dtype: np.dtype


Value = int | Constant  # An int counts the arguments, and then the results of the operations.
_Jaxpr = Any  # Open or closed. JAX's own annotations do not let a variable's type have a dtype.
_Atom = Any  # A variable or a literal of one.


class Operation(NamedTuple):
    primitive: str
    inputs: tuple[Value, ...]
    parameters: tuple[object, ...]


class NotFusable(Exception):
    """The message completes "the activation ..."."""


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """Equal operations compare equal, so a new lambda for the same function compiles nothing."""

    function: Callable[..., jax.Array] = dataclasses.field(compare=False)  # For XLA, and for gradients.
    operations: tuple[Operation, ...] = ()
    result: Value = 0
    name: str | None = None  # If it is one of `NAMED`.

    @property
    def tolerates_approximation(self) -> bool:
        return self.name is not None

    @property
    def tolerates_rounding(self) -> bool:
        return self.name in _TOLERATE_ROUNDING

    def in_kernel(self, *arguments: jax.Array) -> jax.Array:
        return self.evaluate(arguments, lambda x: x.dtype.type(x.value), applied).astype(jnp.float32)

    def evaluate[X](
        self, arguments: Sequence[X], constant: Callable[[Constant], X], apply: Callable[..., X]
    ) -> X:
        """On any kind of value. `apply` takes an operation and its inputs."""
        values = list(arguments)
        read = lambda value: constant(value) if isinstance(value, Constant) else values[value]
        for operation in self.operations:
            values.append(apply(operation, *map(read, operation.inputs)))
        return read(self.result)


def applied(operation: Operation, *inputs: jax.Array | np.generic) -> jax.Array:
    return (_RULES | _INTEGER_RULES)[operation.primitive](*inputs, *operation.parameters)


def gate(activation: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array, jax.Array], jax.Array]:
    return lambda gate, up: standard_promotion()(operator.mul)(activation(gate), up)


@functools.cache
def named(name: str, gated: bool) -> Elementwise:
    function, fast_form = _FORMS[name]
    traced = trace(gate(fast_form), 2) if gated else trace(fast_form, 1)
    function = gate(function) if gated else function
    return dataclasses.replace(traced, function=function, name=name)


@functools.cache
def cotangents(name: str) -> tuple[Elementwise, Elementwise]:
    """Those of a named gated activation's two arguments, each from `(cotangent, gate, up)`."""
    _, activation = _FORMS[name]
    slope = lambda x: jax.jvp(activation, (x,), (jnp.ones_like(x),))[1]
    return trace(lambda d, gate, up: d * up * slope(gate), 3), trace(
        lambda d, gate, up: d * activation(gate), 3
    )


def trace(
    function: Callable[..., jax.Array],
    arity: int,
    shape: tuple[int, ...] = _TRACED_SHAPE,
    name: str = "activation",
) -> Elementwise:
    """Raises `NotFusable` unless `function` is made of supported operations on its arguments and constants."""
    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32)] * arity
    closed, returned = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*arguments)
    if getattr(returned, "shape", None) != shape:
        shapes = jax.tree.map(lambda x: x.shape, returned)
        raise ValueError(f"{name} must be elementwise, but for shape {shape} it returns {shapes}")
    operations: list[Operation] = []
    (result,) = _flatten(closed, list(range(arity)), operations, arity)
    if isinstance(result, Constant):
        raise NotFusable("ignores its argument")
    return Elementwise(function, tuple(operations), result)


def flattened(function: Callable[..., jax.Array], types: Sequence[jax.core.ShapedArray]) -> Elementwise:
    """Like `trace`, for a function of scalars that may also compute in int32, and may be constant."""
    if unknown := {x.dtype for x in types} - {*_DTYPES, _INT32}:
        raise NotFusable(f"computes in {unknown.pop()}")
    closed = jax.make_jaxpr(function)(*types)
    operations: list[Operation] = []
    (result,) = _flatten(closed, list(range(len(types))), operations, len(types), takes_integers=True)
    return Elementwise(function, tuple(operations), result)


def _constant(value: ArrayLike) -> Constant:
    if isinstance(value, jax.core.Tracer):
        raise NotFusable("closes over a traced value")
    if np.size(value) != 1:
        raise NotFusable(f"closes over an array of shape {np.shape(value)}")
    return Constant(np.asarray(value).item(), np.asarray(value).dtype)


def _flatten(
    program: _Jaxpr,
    arguments: list[Value],
    operations: list[Operation],
    arity: int,
    takes_integers: bool = False,
) -> list[Value]:
    """Appends the equations of a jaxpr to `operations`, with calls inlined and constants folded."""
    jaxpr: _Jaxpr = getattr(program, "jaxpr", program)
    consts = getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_constant, consts), *arguments], strict=True))

    def read(var: _Atom) -> Value:
        dtype = var.aval.dtype
        return _constant(np.asarray(var.val, dtype)) if isinstance(var, core.Literal) else values[var]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [read(var) for var in equation.invars]
        parameters = (equation.params[_PARAMETER[name]],) if name in _PARAMETER else ()
        is_integer = takes_integers and any(var.aval.dtype in (_INT32, jnp.bool_) for var in equation.outvars)
        if name == "pow" and isinstance(power := inputs[1], Constant) and float(power.value).is_integer():
            name, inputs, parameters = "integer_pow", inputs[:1], (int(power.value),)
        if name in _CALLS:
            body = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
            # JAX's form splits the argument's bits, which the kernel cannot.
            if jax_internals.is_gaussian(equation):
                body = jax.make_jaxpr(lambda x: jnp.exp(-x * x))(equation.invars[0].aval)
            results = _flatten(body, inputs, operations, arity, takes_integers)
        elif _changes_nothing(equation, inputs):
            results = inputs
        elif name == "integer_pow" and parameters == (0,):
            results = [Constant(1, equation.outvars[0].aval.dtype)]
        elif not (name in _RULES or (name in _INTEGER_RULES and is_integer)) or (
            name == "select_n" and len(inputs) != 3
        ):
            raise NotFusable(f"uses {name}, which the kernel lacks")
        else:
            operation = Operation(name, tuple(inputs), parameters)
            results = [
                _fold_or_append(operation, equation.outvars[0].aval.dtype, operations, arity, is_integer)
            ]
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _changes_nothing(equation: _Jaxpr, inputs: list[Value]) -> bool:
    name, variables = equation.primitive.name, (*equation.invars, *equation.outvars)
    if name == "broadcast_in_dim" and isinstance(inputs[0], Constant):
        return True
    return name in _IDENTITIES or (name in _SHAPING and not any(var.aval.shape for var in variables))


def _fold_or_append(
    operation: Operation, dtype: np.dtype, operations: list[Operation], arity: int, is_integer: bool
) -> Value:
    constants = [x.dtype.type(x.value) for x in operation.inputs if isinstance(x, Constant)]
    if len(constants) == len(operation.inputs):
        with jax.ensure_compile_time_eval():
            return _constant(applied(operation, *constants))
    if dtype not in _DTYPES and not is_integer:
        raise NotFusable(f"computes in {dtype}")
    operations.append(operation)
    return arity + len(operations) - 1
