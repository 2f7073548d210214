"""One pass of an operation as a JAX primitive, so that tracing, `vmap` and sharding are written once for all."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir, xla

from jax_cluster import _jax_internals


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Launch:
    """A kernel with its plain definition. Both map `(operands, options)` to results.

    Operands and results are named tuples of arrays or None, and the `*_axes` are the same tuples holding each
    array's axis names, as in "batch token head dim". The leading "batch" axes may differ in size: with B the
    largest, example i uses entry `i // (B // b)` of an array that has b.
    """

    kernel: Callable[[Any, Any], Any]
    definition: Callable[[Any, Any], Any]
    operand_axes: Any
    result_axes: Any
    per_example: tuple[str, ...] = ()  # Operands that `vmap` must repeat, because results take their shape.

    def __call__(self, operands: Any, options: Hashable) -> Any:
        return _launch(self, options, operands)


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """A launch traced at given shapes."""

    launch: Launch
    options: Hashable
    operand_tree: Any
    result_tree: Any
    interpreted: bool

    def __repr__(self) -> str:
        return getattr(self.launch.kernel, "__name__", "kernel")

    def definition(self, *leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(self.launch.definition(self.operand_tree.unflatten(leaves), self.options))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _launch(launch: Launch, options: Hashable, operands: Any) -> Any:
    leaves, operand_tree = jax.tree.flatten(operands)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    with jax.enable_x64(False):  # Mosaic's index arithmetic is 32-bit.
        kernel, results = jax.make_jaxpr(lambda x: launch.kernel(x, options), return_shape=True)(shapes)
    call = _Call(
        launch, options, operand_tree, jax.tree.structure(results), _jax_internals.interpreting_kernels()
    )
    return call.result_tree.unflatten(_launch_p.bind(*leaves, call=call, kernel=kernel))


def _abstract_eval(*operands: Any, call: _Call, kernel: Any) -> tuple[Sequence[Any], Any]:
    return kernel.out_avals, _jax_internals.ordered_effects(kernel)


def _lower_kernel(ctx: Any, *operands: Any, call: _Call, kernel: Any) -> Any:
    with jax.enable_x64(False):
        return mlir.lower_fun(core.jaxpr_as_fun(kernel))(ctx, *operands)


def _lower_elsewhere(ctx: Any, *operands: Any, call: _Call, kernel: Any) -> Any:
    """A machine with a Hopper can still place a computation on its CPU, which shows only now."""
    if call.interpreted:
        return _lower_kernel(ctx, *operands, call=call, kernel=kernel)
    return mlir.lower_fun(call.definition)(ctx, *operands)


def _fold_into_batch(
    leaves: Sequence[jax.Array], mapped_axes: Sequence[int | None], *, call: _Call, kernel: Any
) -> tuple[list[jax.Array], list[int]]:
    """`vmap` as one launch: the mapped axis becomes the major part of the batch."""
    size = next(x.shape[axis] for x, axis in zip(leaves, mapped_axes, strict=True) if axis is not None)
    if size == 0:
        return [jnp.zeros((0, *x.shape), x.dtype) for x in kernel.out_avals], [0] * len(kernel.out_avals)
    names = [path[-1].name for path, _ in jax.tree.leaves_with_path(call.operand_tree.unflatten(leaves))]

    def fold(name: str, x: jax.Array, axis: int | None) -> jax.Array:
        if axis is None and x.shape[0] == 1 and name not in call.launch.per_example:
            return x
        x = jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        return x.reshape(size * x.shape[1], *x.shape[2:])

    folded = call.operand_tree.unflatten(map(fold, names, leaves, mapped_axes))
    results = jax.tree.leaves(call.launch(folded, call.options))
    return [x.reshape(size, *one.shape) for x, one in zip(results, kernel.out_avals, strict=True)], [0] * len(
        results
    )


def _refuse_higher_order(*args: Any, **params: Any) -> Any:
    raise TypeError(
        "jax_cluster's kernels have first-order reverse-mode gradients only; "
        'for jvp and higher orders pass implementation="xla"'
    )


_launch_p = core.Primitive("jax_cluster_launch")
_launch_p.multiple_results = True
_launch_p.def_impl(functools.partial(xla.apply_primitive, _launch_p))
_launch_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(_launch_p, _lower_elsewhere)
mlir.register_lowering(_launch_p, _lower_kernel, platform="cuda")
batching.primitive_batchers[_launch_p] = _fold_into_batch
ad.primitive_jvps[_launch_p] = _refuse_higher_order
