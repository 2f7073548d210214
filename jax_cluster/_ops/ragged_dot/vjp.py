"""The derivatives of a grouped product. Those of either form are products of the two forms."""

import dataclasses
import functools
from collections.abc import Container, Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_cluster._ops.matmul.operands import FLOAT8_DTYPES, FLOAT32
from jax_cluster._ops.matmul.reference import accumulator_dtype
from jax_cluster._ops.quantize.array import Quantized
from jax_cluster._ops.ragged_dot.groups import Groups
from jax_cluster._ops.ragged_dot.launch import multiply
from jax_cluster._ops.ragged_dot.operands import Factors, Options
from jax_cluster._runtime.promotion import standard_promotion
from jax_cluster._runtime.transforms.linear import linear_map
from jax_cluster._runtime.transforms.sharding import sharded_like, varying_alike
from jax_cluster._runtime.types import PyTree

_Arrays = Sequence[jax.Array]
_TMA_ROW = 8  # The fewest 16-bit numbers in a row that TMA reads in place.


def product(x: Factors, groups: Groups, options: Options) -> jax.Array:
    """Of `a` and `b`, with perhaps a `bias`. On XLA it has derivatives of every order and mode."""
    return (_on_kernel if options.on_kernel else _on_xla)(*varying_alike((x, groups)), options)


@standard_promotion()
def sum_groups(rows: jax.Array, weights: jax.Array | None, groups: Groups, options: Options) -> jax.Array:
    """The `[batch, G, N]` sums of each group's `rows`, times their `[batch, 1, M]` weights, in a fixed order."""
    parts = _as_bfloat16_terms(rows) if options.on_kernel and rows.dtype == FLOAT32 else [rows]
    weights = jnp.ones((1, *rows.shape[1:3])) if weights is None else weights
    columns = jnp.repeat(weights.astype(parts[0].dtype)[..., None], _TMA_ROW, -1)
    options = dataclasses.replace(options, transpose_a=True, out_dtype=accumulator_dtype(rows.dtype))
    first, *others = (product(Factors(columns, part), groups, options)[:, :, 0] for part in parts)
    return sum(others, first)


def _as_bfloat16_terms(x: jax.Array) -> list[jax.Array]:
    """The 24 bits of a float32 number are those of three bfloat16 ones."""
    terms = []
    for _ in range(3):
        terms.append(jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
        x = jnp.where(jnp.isfinite(terms[-1]), x - terms[-1], 0)
    return [term.astype(jnp.bfloat16) for term in terms]


def _launch(x: Factors, groups: Groups, options: Options) -> jax.Array:
    return multiply(x, groups, options).out


@standard_promotion()
def _gradients(
    x: Factors, groups: Groups, d_out: jax.Array, options: Options, wanted: Container[str]
) -> dict[str, jax.Array]:
    if options.on_kernel and d_out.dtype != x.a.dtype:
        d_out = d_out.astype(FLOAT32)
    backward = Options(
        name=options.name.replace("forward", "backward"),
        out_dtype=d_out.dtype,
        on_kernel=options.on_kernel,
        precision=options.precision,
        widens_to=x.a.dtype if x.is_quantized else None,
    )

    def gradient(like: jax.Array, a: jax.Array, b: jax.Array, **flags: bool) -> jax.Array:
        dtype = like.dtype if len(like) == len(d_out) else accumulator_dtype(like.dtype)
        of_factor = dataclasses.replace(backward, out_dtype=dtype, **flags)  # type: ignore[arg-type]
        return product(Factors(a, b), groups, of_factor)

    if options.transpose_a:
        rules = {
            "a": lambda: gradient(x.a, x.b, d_out, transpose_b=True),
            "b": lambda: gradient(x.b, x.a, d_out),
        }
    else:
        groups = _sharded_as_experts(groups, jax.tree.leaves(x.b)[0])
        of_b = (d_out, x.a) if options.transpose_b else (x.a, d_out)
        rules = {
            "a": lambda: gradient(x.a, d_out, x.b, transpose_b=not options.transpose_b),
            "b": lambda: gradient(x.b, *of_b, transpose_a=True),
            "bias": lambda: sum_groups(d_out, None, groups, backward),
        }
    return {name: _summed_to(rule(), getattr(x, name)) for name, rule in rules.items() if name in wanted}


def _sharded_as_experts(groups: Groups, weights: jax.Array) -> Groups:
    """On an Explicit mesh, this is how a device learns to compute the gradient of its own experts alone."""
    sharding = jax.typeof(weights).sharding
    if not sharding.mesh.explicit_axes:
        return groups
    return jax.reshard(groups, sharding.update(spec=jax.P(None, sharding.spec[1])))


def _summed_to(gradient: jax.Array, like: jax.Array) -> jax.Array:
    if len(like) != len(gradient):
        gradient = gradient.reshape(len(like), -1, *gradient.shape[1:]).sum(1)
    return sharded_like(gradient.astype(like.dtype), like)


def _has_gradient(x: jax.Array | None) -> bool:
    return x is not None and not isinstance(x, Quantized) and x.dtype not in FLOAT8_DTYPES


def _backward(options: Options, saved: tuple[Factors, Groups], d_out: jax.Array) -> tuple[Factors, None]:
    x, groups = saved
    given = [name for name, array in x._asdict().items() if _has_gradient(array)]
    gradients = _gradients(x, groups, d_out, options, given)
    return Factors._make(map(gradients.get, Factors._fields)), None


_on_kernel = jax.custom_vjp(_launch, nondiff_argnums=(2,))
_on_kernel.defvjp(lambda x, groups, options: (_launch(x, groups, options), (x, groups)), _backward)

# JAX cannot transpose the definition's loops, whose lengths are traced, so the rule says how.
_on_xla = jax.custom_jvp(_launch, nondiff_argnums=(2,))


@functools.partial(_on_xla.defjvp, symbolic_zeros=True)
@standard_promotion()
def _(
    options: Options, primals: tuple[Factors, Groups], tangents: tuple[Factors, Groups]
) -> tuple[jax.Array, PyTree]:
    out = _on_xla(*primals, options)
    varied = {
        name: d
        for name, d in tangents[0]._asdict().items()
        if not isinstance(d, SymbolicZero | Quantized | None)
    }
    if not varied or not jnp.issubdtype(out.dtype, jnp.inexact):
        return out, SymbolicZero(jax.typeof(out).to_tangent_aval())
    (leaves, tree), names = jax.tree.flatten(primals), tuple(varied)

    @standard_promotion()
    def push_forward(fixed: _Arrays, vector: _Arrays) -> _Arrays:
        (x, groups), d = jax.tree.unflatten(tree, fixed[1:]), dict(zip(names, vector, strict=True))
        terms = [Factors(d["a"], x.b)] if "a" in d else []
        if d.keys() - {"a"}:
            b = d["b"] if "b" in d else jax.tree.map(jnp.zeros_like, x.b)
            terms.append(Factors(x.a, b, bias=d.get("bias")))
        return [functools.reduce(jnp.add, (product(term, groups, options) for term in terms))]

    def pull_back(fixed: _Arrays, cotangents: _Arrays) -> _Arrays:
        d_out = fixed[0] if cotangents[0] is None else cotangents[0]
        x, groups = jax.tree.unflatten(tree, fixed[1:])
        gradients = _gradients(x, groups, d_out, options, names)
        return [gradients[name] for name in names]

    fixed = [jnp.zeros_like(out), *leaves]
    return out, linear_map(push_forward, pull_back, fixed, list(varied.values()), results=1)[0]
