"""One product as a `Launch`, and its gradients, whose products are further launches of the same kernel."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero

from jax_cluster._ops.matmul import recipe, reference
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._ops.matmul.limits import LONGEST_AXIS
from jax_cluster._ops.matmul.operands import (
    AXES,
    FLOAT32,
    Operands,
    Options,
    Results,
    float16_unit,
    preactivation_dtype,
    tuning_keys,
    whole_blocks,
)
from jax_cluster._runtime.launch import Devices, Launch
from jax_cluster._runtime.promotion import standard_promotion
from jax_cluster._runtime.transforms.signature import AxesTable
from jax_cluster._runtime.tuning.tunable import Tunable
from jax_cluster._runtime.types import PyTree

# For each operand's gradient, the factors that it takes. A scale's gradient recomputes the product.
_FACTORS_NEEDED = {"a": ("b", "b2"), "b": ("a",), "b2": ("a",), "scale_a": ("a", "b"), "scale_b": ("a", "b")}


# The kernel is imported on first use, so that `import jax_cluster` outlives a change in Pallas.
def matmul_kernel(operands: Operands, options: Options) -> Results:
    from jax_cluster._ops.matmul.kernel import call

    return call.run(operands, options)


def _tuning_candidates(operands: Operands, options: Options) -> tuple[MatmulConfig, ...]:
    from jax_cluster._ops.matmul.kernel import call

    return call.tuning_candidates(operands, options)


def _across_devices(operands: Operands, options: Options, devices: Devices) -> Results:
    """Where devices share out K, the epilogue has to wait for the sum of their float32 parts."""
    bare = dataclasses.replace(options, out_dtype=FLOAT32, activation=None, preactivation_dtype=None)
    branches = [Operands(*operands[:4])]
    if operands.gated and operands.b2 is not None:
        branches = [Operands(operands.a, b) for b in (operands.b, operands.b2)]
    return reference.epilogue(
        [devices.sum(_multiply(factors, bare).out) for factors in branches], operands, options
    )


def _operand_axes(operands: Operands, options: Options) -> AxesTable:
    a = "contracted row" if options.transpose_a else AXES["a"]
    b = "column contracted" if options.transpose_b else AXES["b"]
    return {name: f"batch group {axes}" for name, axes in (AXES | {"a": a, "b": b, "a2": a, "b2": b}).items()}


launch: Launch[Operands, Options, Results] = Launch(
    kernel=matmul_kernel,
    definition=reference.definition,
    operand_axes=_operand_axes,
    result_axes=dict.fromkeys(Results._fields, "batch group row column"),
    across_devices=_across_devices,
    tunable=Tunable("matmul", MatmulConfig, _tuning_candidates, tuning_keys),
    units=lambda operands, options: whole_blocks(operands, _operand_axes(operands, options)),
)
_ON_XLA = dataclasses.replace(
    launch, kernel=reference.definition, tunable=None, exports_kernel=False, takes_64_bits=True
)


def _multiply(operands: Operands, options: Options) -> Results:
    return (launch if options.on_kernel else _ON_XLA)(operands, options)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def product(operands: Operands, options: Options) -> jax.Array:
    if options.recipe:
        operands, options, _ = recipe.for_product(operands, options, ())
    return _multiply(operands, options).out


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Wanted:
    """The name and the type of each operand that is being differentiated."""

    types: tuple[tuple[str, ShapedArray], ...]


class Saved(NamedTuple):
    wanted: _Wanted
    operands: dict[str, jax.Array]  # Only those that the wanted gradients need.
    preactivations: list[jax.Array]


def forward(primals: PyTree, options: Options) -> tuple[jax.Array, Saved]:
    """`primals` are `Operands` in which each array comes with whether it is being differentiated."""
    operands = jax.tree.map(lambda x: x.value, primals)
    wanted = {
        name: jax.typeof(x.value) for name, x in primals._asdict().items() if getattr(x, "perturbed", False)
    }
    if options.activation and wanted.keys() - {"residual"}:
        options = dataclasses.replace(
            options, preactivation_dtype=preactivation_dtype(options.activation, options.out_dtype)
        )
    readers, kept = set(wanted), dict[str, jax.Array]()
    if options.recipe:
        operands, options, kept = recipe.for_product(operands, options, wanted)
        readers &= {"scale_a", "scale_b"}
    results = _multiply(operands, options)
    needed = {"scale_a", "scale_b"}.union(*(_FACTORS_NEEDED.get(name, ()) for name in readers))
    kept |= {name: x for name, x in operands._asdict().items() if name in needed and x is not None}
    return results.out, Saved(_Wanted(tuple(wanted.items())), kept, [z for z in results[1:] if z is not None])


@standard_promotion()
def backward(options: Options, saved: Saved, d_out: jax.Array) -> tuple[Operands]:
    if isinstance(d_out, SymbolicZero):
        return (Operands._make(None for _ in Operands._fields),)
    d_z = [d_out]  # One for each branch.
    if saved.preactivations and options.activation:
        function = options.activation.function
        _, pull_back = jax.vjp(
            lambda *z: function(*z).astype(FLOAT32), *(z.astype(FLOAT32) for z in saved.preactivations)
        )
        d_z = list(pull_back(d_out.astype(FLOAT32)))
    return (from_preactivations(options, saved, d_z, residual=d_out),)


@standard_promotion()
def from_preactivations(
    options: Options, saved: Saved, d_z: list[jax.Array], **gradients: jax.Array
) -> Operands:
    """The wanted gradients, from the cotangents of the activation's arguments and some that are known."""
    wanted, x = dict(saved.wanted.types), saved.operands
    gradients |= zip(("bias", "bias2"), d_z, strict=False)

    scales = {"scale_a": _expanded(x.get("scale_a"), -1), "scale_b": _expanded(x.get("scale_b"), -2)}
    if wanted.keys() & {"scale_a", "scale_b"}:
        unscaled = dataclasses.replace(
            options, name=_backward_name(options), out_dtype=FLOAT32, activation=None, config=None
        )
        unscaled = recipe.launched(unscaled) if options.recipe else unscaled
        d_scale = d_z[0].astype(FLOAT32) * _multiply(Operands(x["a"], x["b"]), unscaled).out
        gradients["scale_a"] = _scaled(d_scale, scales["scale_b"]).sum(-1)
        gradients["scale_b"] = _scaled(d_scale, scales["scale_a"]).sum(-2)
    for name in ("bias", "bias2"):
        if name in wanted:
            gradients[name] = gradients[name].sum(-2, dtype=FLOAT32)
    if wanted.keys() & {"a", "b", "b2"}:
        gradients |= _operand_gradients([_scaled(d, *scales.values()) for d in d_z], x, wanted, options)
    summed = {name: _summed_to(gradients[name], like) for name, like in wanted.items()}
    return Operands._make(map(summed.get, Operands._fields))


def _operand_gradients(
    d_sums: list[jax.Array], x: dict[str, jax.Array], wanted: dict[str, ShapedArray], options: Options
) -> dict[str, jax.Array]:
    transpose_a, transpose_b = options.transpose_a, options.transpose_b
    gradient = functools.partial(_gradient_product, of=options)
    if options.recipe:
        of_factors = lambda name, factors: gradient(wanted[name], factors, False, True)
        return recipe.operand_gradients(d_sums, x, wanted, options, of_factors)
    gradients = {}
    if "a" in wanted:
        (d_sum, *d_second), unit = _rounded(d_sums, wanted["a"], contracted=-1)
        if transpose_a:
            factors, flags = Operands(x["b"], d_sum, scale_b=unit), (transpose_b, True)
        else:
            second_term = (*d_second, x["b2"]) if "b2" in x else ()
            factors, flags = (
                Operands(d_sum, x["b"], *second_term)._replace(scale_a=unit),
                (False, not transpose_b),
            )
        gradients["a"] = gradient(wanted["a"], factors, *flags)
    for name, unrounded in zip(("b", "b2"), d_sums, strict=False):
        if like := wanted.get(name):
            (d_sum,), unit = _rounded([unrounded], like, contracted=-2)
            if transpose_b:
                gradients[name] = gradient(like, Operands(d_sum, x["a"], scale_a=unit), True, transpose_a)
            else:
                gradients[name] = gradient(
                    like, Operands(x["a"], d_sum, scale_b=unit), not transpose_a, False
                )
    return gradients


def _rounded(
    cotangents: list[jax.Array], like: ShapedArray, *, contracted: int
) -> tuple[list[jax.Array], jax.Array | None]:
    """The cotangents as the tensor cores take them for a gradient of type `like`, and their units.

    Only values that are added up share a unit, so that no row or column can spoil another's gradient.
    """
    if like.dtype != jnp.float16 or cotangents[0].dtype == like.dtype:
        return [d.astype(like.dtype) for d in cotangents], None
    wide = [d.astype(FLOAT32) for d in cotangents]
    summed = (*(axis for axis in (0, 1) if like.shape[axis] == 1), contracted)
    sizes = (jnp.where(jnp.isfinite(d), jnp.abs(d), 0).max(summed, keepdims=True, initial=0) for d in wide)
    unit = float16_unit(functools.reduce(jnp.maximum, sizes))
    return [(d / unit).astype(like.dtype) for d in wide], unit.squeeze(contracted)


def _gradient_product(
    like: ShapedArray, factors: Operands, transpose_a: bool, transpose_b: bool, *, of: Options
) -> jax.Array:
    """The gradient of an operand of type `like`. One that was broadcast still has to be summed, from float32."""
    (batch, group), a, b = like.shape[:2], factors.a, factors.b
    options = Options(
        name=_backward_name(of),
        out_dtype=like.dtype,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        on_kernel=of.on_kernel,
    )
    shares_weight = transpose_a and not transpose_b and group == 1 and a.shape[:2] == b.shape[:2]
    if shares_weight and len(a) // max(batch, 1) * a.shape[1] * a.shape[2] <= LONGEST_AXIS:
        # The examples that share a weight lie along the contracted axis of its gradient.
        by_weight = lambda x: x.reshape(batch, len(x) // max(batch, 1) * x.shape[1], *x.shape[2:])
        factors = factors._replace(a=by_weight(a), b=by_weight(b))
        options = dataclasses.replace(options, sums_group=True)
    elif factors.batch_shape != (batch, group):
        options = dataclasses.replace(options, out_dtype=FLOAT32)
    return _multiply(factors, options).out


def _backward_name(options: Options) -> str:
    return options.name.replace("forward", "backward")


def _expanded(scale: jax.Array | None, axis: int) -> jax.Array | None:
    return None if scale is None else jnp.expand_dims(scale.astype(FLOAT32), axis)


def _scaled(x: jax.Array, *scales: jax.Array | None) -> jax.Array:
    for scale in scales:
        x = x if scale is None else x.astype(FLOAT32) * scale
    return x


def _summed_to(gradient: jax.Array, like: ShapedArray) -> jax.Array:
    if axes := tuple(axis for axis, size in enumerate(like.shape) if size != gradient.shape[axis]):
        gradient = gradient.sum(axes, dtype=FLOAT32, keepdims=True)
    gradient = gradient.astype(like.dtype)
    return jax.reshard(gradient, like.sharding) if like.sharding.mesh.explicit_axes else gradient


product.defvjp(forward, backward, symbolic_zeros=True)
