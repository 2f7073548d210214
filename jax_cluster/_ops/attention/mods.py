"""Divides a `score_mod` or a `mask_mod` between XLA and the kernels.

What depends on the query alone, or on the key alone, XLA evaluates once for each: captured arrays are indexed there.
Those values become operands of the call. Only what is left runs for each logit.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jax_cluster._ops.matmul.elementwise import Constant, Elementwise, NotFusable, applied, flattened
from jax_cluster._runtime import hardware
from jax_cluster._runtime.dispatch import warn_once
from jax_cluster._runtime.transforms.sharding import varying_alike

Function = Callable[..., jax.Array]

_INDICES = frozenset(range(4))  # A logit's axes.
_QUERY, _KEY, _SCORE = 2, 3, 4
_Needs = frozenset[int]  # What a value depends on.
_Var = Any  # JAX's own annotations do not let a variable's type have a shape.


@dataclasses.dataclass(frozen=True)
class Mod:
    """What runs for each logit: a function of the score, if there is one, and then of the operands."""

    function: Callable[..., jax.Array] = dataclasses.field(compare=False)  # Of scalars.
    program: Elementwise | None  # None if the kernels cannot run it.
    slopes: tuple[Elementwise | None, ...]  # By each argument. None for one that is no float.
    are_positions: tuple[bool, ...]  # For each operand, whether it is `q` or `k` itself.
    obstacle: str | None
    identity: object  # Parts two functions that have no program to compare.

    @property
    def digest(self) -> str:
        """The same in every process, and for other constants."""
        names = [operation.primitive for operation in self.program.operations] if self.program else []
        return f"{zlib.crc32(' '.join(names).encode()):08x}"

    @property
    def ends_in_sum(self) -> bool:
        """Of two values. A compiler may drop a constant term."""
        if self.program is None or isinstance(self.program.result, Constant):
            return False
        number = self.program.result - len(self.slopes)  # The arguments come first.
        last = self.program.operations[number] if number >= 0 else None
        return (
            last is not None
            and last.primitive in ("add", "sub")
            and all(isinstance(x, int) for x in last.inputs)
        )

    def __call__(self, *arguments: jax.Array) -> jax.Array:
        """On `[b, n, t, s]` arrays that broadcast. A program, unlike a jaxpr, holds under any mesh."""
        if self.program is None:
            return over_logits(self.function, *arguments)
        return _run(self, *varying_alike(jnp.broadcast_arrays(*arguments)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(mod: Mod, *arguments: jax.Array) -> jax.Array:
    return _evaluated(mod.program, arguments)


@_run.defjvp
def _run_jvp(
    mod: Mod, arguments: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, Any]:
    """The slopes were made with the function's own rules, which flattening has dropped."""
    result = _run(mod, *arguments)
    terms = [
        (_evaluated(slope, arguments) * tangent).astype(result.dtype)
        for slope, tangent in zip(mod.slopes, tangents, strict=True)
        if slope
    ]
    return result, sum(terms[1:], terms[0]) if terms else np.zeros(result.shape, jax.dtypes.float0)


def _evaluated(program: Elementwise | None, arguments: Sequence[jax.Array]) -> jax.Array:
    assert program is not None
    return program.evaluate(arguments, lambda x: jnp.full_like(arguments[0], x.value, x.dtype), applied)


class Traced(NamedTuple):
    mod: Mod
    operands: tuple[jax.Array, ...]  # Each broadcasts to the logits.
    cause: str | None  # Why some are as large as the logits, if they are.


def over_logits(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """A function of scalars, on `[b, n, t, s]` arrays that broadcast."""
    if not arrays[0].ndim:
        return function(*arrays)
    axes = [None if x.shape[0] == 1 else 0 for x in arrays]
    inner = [x[0] if axis is None else x for x, axis in zip(arrays, axes, strict=True)]
    rest = lambda *parts: over_logits(function, *parts)
    return jax.vmap(rest, axes)(*inner) if 0 in axes else rest(*inner)[None]


def trace(
    name: str, function: Function, indices: Sequence[jax.Array], of_keys: Sequence[jax.Array] | None = None
) -> Traced:
    """`indices` are b, n, q and k, as arrays that broadcast to the logits. A value of k without q takes `of_keys`."""
    graph = _Graph(name, function)
    try:
        parts = graph.divided(lambda needs: _SCORE in needs or needs >= {_QUERY, _KEY})
        mod = parts.mod()
        cause = mod.obstacle
    except NotFusable as error:
        cause = f"{name} {error}"
    if cause is not None:
        try:
            parts = graph.divided(lambda needs: _SCORE in needs)
        except NotFusable as error:
            raise ValueError(f"{name} must be elementwise in the score, but it {error}") from None
        mod = parts.mod()
    own = lambda var: of_keys if of_keys and graph.needs(var) & {_QUERY, _KEY} == {_KEY} else indices
    return Traced(mod, tuple(graph.evaluate(var, own(var)) for var in parts.operands), cause)


def report_whole_array(operation: str, cause: str, implementation: str | None) -> None:
    """For an array as large as the logits, where the user gave none."""
    if implementation == "kernel":
        raise ValueError(
            f'{operation} cannot run with implementation="kernel": {cause}. '
            "With implementation=None it is evaluated into an array of T x S."
        )
    if implementation is None and hardware.device_info().compute_capability:
        warn_once(f"jax_cluster.{operation} makes an array of T x S: {cause}.")


class _Graph:
    """The function of scalars, and what each of its values depends on."""

    def __init__(self, name: str, function: Callable[..., jax.Array]) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function or None; got {function!r}")
        self.name, self.has_score = name, name == "score_mod"

        def checked(*arguments: jax.Array) -> jax.Array:
            result = jnp.asarray(function(*arguments))
            if result.shape:
                raise ValueError(f"{name} must be elementwise, but for scalars it returns {result.shape}")
            if (result.dtype == jnp.bool_) == self.has_score or jnp.iscomplexobj(result):
                kind = "real numbers" if self.has_score else "booleans"
                raise TypeError(f"{name} must return {kind}; got {result.dtype}")
            return result.astype(jnp.float32) if self.has_score else result

        dtypes = [jnp.float32] * self.has_score + [jnp.int32] * 4
        with jax.disable_jit():  # Which inlines every call.
            self.closed = jax.make_jaxpr(checked)(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))
        self.jaxpr: Any = self.closed.jaxpr
        own = [_SCORE] * self.has_score + sorted(_INDICES)
        self._needs = {var: frozenset([i]) for var, i in zip(self.jaxpr.invars, own, strict=True)}
        for equation in self.jaxpr.eqns:
            self._needs |= dict.fromkeys(equation.outvars, self.needs(*equation.invars))

    def needs(self, *atoms: _Var) -> _Needs:
        variables = (atom for atom in atoms if not isinstance(atom, core.Literal))
        return frozenset().union(*(self._needs.get(var, ()) for var in variables))

    def divided(self, is_inside: Callable[[_Needs], bool]) -> "_Parts":
        (result,) = self.jaxpr.outvars
        equations, wanted = list[Any](), [result]
        for equation in reversed(self.jaxpr.eqns):
            if is_inside(self.needs(*equation.invars)) and {*map(id, equation.outvars)} & {*map(id, wanted)}:
                equations.insert(0, equation)
                wanted += [var for var in equation.invars if not isinstance(var, core.Literal)]
        if arrays := [var.aval for var in wanted if var.aval.shape]:
            largest = max(arrays, key=lambda array: array.size)
            raise NotFusable(f"reads an array, {largest.dtype}{list(largest.shape)}, for each logit")
        unique = {id(var): var for var in wanted}.values()
        return _Parts(self, equations, [var for var in unique if not is_inside(self.needs(var))])

    def evaluate(self, var: _Var, indices: Sequence[jax.Array]) -> jax.Array:
        equations = [x for x in self.jaxpr.eqns if self.needs(*x.invars) <= self.needs(var)]
        part = _function_of([*self.jaxpr.constvars, *self.jaxpr.invars[-4:]], equations, var)
        part = functools.partial(part, *self.closed.consts)
        nothing = jnp.zeros((1,) * indices[0].ndim, jnp.int32)
        return over_logits(part, *(x if i in self.needs(var) else nothing for i, x in enumerate(indices)))


def _function_of(inputs: Sequence[_Var], equations: Sequence[Any], result: _Var) -> Callable[..., jax.Array]:
    """It holds no captured array, so it may outlive a trace."""

    def run(*arguments: jax.Array) -> jax.Array:
        values = dict(zip(map(id, inputs), arguments, strict=True))
        read = lambda var: values[id(var)] if id(var) in values else jnp.asarray(var.val, var.aval.dtype)
        for equation in equations:
            primitive, given = equation.primitive, varying_alike(list(map(read, equation.invars)))
            parameters = primitive.get_bind_params(equation.params)
            found = given[0] if primitive.name == "pvary" else primitive.bind(*given, **parameters)
            found = found if primitive.multiple_results else [found]
            values.update(zip(map(id, equation.outvars), found, strict=True))
        return jnp.asarray(read(result))

    return run


class _Parts(NamedTuple):
    graph: _Graph
    equations: Sequence[Any]  # Those that run for each logit.
    operands: Sequence[_Var]

    def mod(self) -> Mod:
        graph = self.graph
        inputs = [*graph.jaxpr.invars[: graph.has_score], *self.operands]
        function = _function_of(inputs, self.equations, graph.jaxpr.outvars[0])
        positions = tuple(any(var is index for index in graph.jaxpr.invars[-2:]) for var in self.operands)
        types = [var.aval for var in inputs]
        has_slope = [graph.has_score and jnp.issubdtype(x.dtype, jnp.floating) for x in types]
        try:
            program = flattened(function, types)
            slopes = [flattened(jax.grad(function, i), types) if x else None for i, x in enumerate(has_slope)]
        except NotFusable as error:
            return Mod(function, None, (), positions, f"{graph.name} {error}", object())
        return Mod(function, program, tuple(slopes), positions, None, None)
