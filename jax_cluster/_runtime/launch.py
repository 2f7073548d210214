"""One pass of an operation as a JAX primitive, which traces it once and gives it `vmap` and sharding."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, xla

from jax_cluster._runtime import jax_internals
from jax_cluster._runtime.promotion import standard_promotion
from jax_cluster._runtime.transforms import sharding
from jax_cluster._runtime.transforms.batching import run_mapped
from jax_cluster._runtime.transforms.signature import Array, AxesTable, Signature, entry_at
from jax_cluster._runtime.tuning.tunable import Tunable, observer
from jax_cluster._runtime.types import Mesh, PyTree

_Pass = Callable[[PyTree, Any], PyTree]  # From the operands and the options to the results.


@dataclasses.dataclass(frozen=True)
class Devices:
    """Those along some mesh axes, which share out a launch's "contracted" axis."""

    axes: sharding.MeshAxes

    @property
    def count(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    def sum[Tree](self, x: Tree) -> Tree:
        return lax.psum(x, self.axes) if self.axes else x

    def max(self, x: jax.Array) -> jax.Array:
        return lax.pmax(x, self.axes) if self.axes else x


ONE_DEVICE = Devices(())


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Launch[Operands, Options, Results]:
    """A kernel with its plain definition.

    Operands and results are named tuples of arrays or None, and the options are hashable. The `*_axes` name each
    array's axes, as in `{"query": "batch token head dim"}`. See `Signature` for how axes of one name may differ
    in size.
    """

    kernel: Callable[[Operands, Options], Results]
    definition: Callable[[Operands, Options], Results]
    operand_axes: AxesTable | Callable[[Operands, Options], AxesTable]
    result_axes: AxesTable | Callable[[Operands, Options], AxesTable]
    per_example: tuple[str, ...] = ()  # Operands that `vmap` must repeat, because results take their shape.
    anchors: tuple[str, ...] = ()  # See `Signature`.
    units: Callable[[Operands, Options], Mapping[str, int]] = lambda operands, options: {}  # Likewise.
    # Runs instead on each device of a mesh. Its results may be wider, and are rounded once they are added up.
    on_shard: Callable[[Operands, Options], Results] | None = None
    # Runs instead where each device holds a part of the "contracted" axis.
    across_devices: Callable[[Operands, Options, Devices], Results] | None = None
    # May give other launches' results in its place, where lowering finds an Auto mesh.
    on_auto_mesh: Callable[[Operands, Options], Results | None] = lambda operands, options: None
    tunable: Tunable[Operands, Options] | None = None
    exports_kernel: bool = True  # Otherwise `jax.export` gets the definition.
    takes_64_bits: bool = False  # Mosaic does not: its index arithmetic is 32-bit.

    def __call__(self, operands: Operands, options: Options) -> Results:
        return _launch(self, options, operands)

    def on_xla(self, operands: Operands, options: Options) -> Results:
        """The definition, with all of JAX's derivatives. Not for a launch with a contracted axis."""
        return _on_xla(self, options, operands)

    def on_shards(
        self,
        function: Callable[[Operands, Options], Results],
        operands: Operands,
        options: Options,
        like: Results,
    ) -> Results:
        """Divides another function over an Explicit mesh, with its derivatives. `like` has the results' types."""
        call = _call(self, operands, options, like)
        run_shard = lambda _, *shards: call.flat(function, *sharding.varying_alike(shards))
        results = sharding.on_explicit_mesh(
            run_shard, call.signature, _mesh_of(operands), jax.tree.leaves(operands)
        )
        return call.result_tree.unflatten(results)

    def _integer_width(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.takes_64_bits else jax.enable_x64(False)

    def _tuned_kernel(self, operands: Operands, options: Options) -> Results:
        if self.tunable is None:
            return self.kernel(operands, options)
        return self.tunable.with_winner(self.kernel, operands, options)


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """A launch at given shapes, over flat lists of arrays."""

    launch: Launch
    options: Hashable
    signature: Signature
    operand_tree: jax.tree_util.PyTreeDef
    result_tree: jax.tree_util.PyTreeDef
    interpreted: bool

    def __repr__(self) -> str:
        return getattr(self.launch.kernel, "__name__", "kernel")

    def flat(self, function: _Pass, *leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(self.operand_tree.unflatten(leaves), self.options))

    def run_on_auto_mesh(self, *whole: jax.Array) -> list[jax.Array]:
        instead = self.flat(self.launch.on_auto_mesh, *whole)
        return instead or sharding.on_auto_mesh(self.run_shard, self.signature, whole)

    def run_shard(self, contracted_over: sharding.MeshAxes, *shards: jax.Array) -> list[jax.Array]:
        if not contracted_over:
            return self.flat(self.launch.on_shard or self.launch, *shards)
        across_devices, devices = self.launch.across_devices, Devices(contracted_over)
        assert across_devices, "a launch with a contracted axis must say how to sum it"
        return self.flat(lambda operands, options: across_devices(operands, options, devices), *shards)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
@standard_promotion()
def _launch(launch: Launch, options: Hashable, operands: PyTree) -> PyTree:
    mesh, leaves = _mesh_of(operands), jax.tree.leaves(operands)
    if jax_internals.explicit_axes(mesh):
        call = _call(launch, operands, options, _traced(launch.definition, operands, options)[1])
        return call.result_tree.unflatten(
            sharding.on_explicit_mesh(call.run_shard, call.signature, mesh, leaves)
        )
    with launch._integer_width():
        kernel, results = _traced(launch._tuned_kernel, operands, options)
    call = _call(launch, operands, options, results)
    primitive = _manual_p if mesh.manual_axes else _partitionable_p
    return call.result_tree.unflatten(primitive.bind(*leaves, call=call, kernel=kernel))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
@standard_promotion()
def _on_xla(launch: Launch, options: Hashable, operands: PyTree) -> PyTree:
    """XLA divides the definition over an Auto mesh by itself, but JAX's rules for an Explicit one refuse much."""
    if not has_explicit_axes(operands):
        return launch.definition(operands, options)
    _, like = _traced(launch.definition, operands, options)
    return launch.on_shards(launch.definition, operands, options, like)


def has_explicit_axes(operands: PyTree) -> bool:
    return bool(jax_internals.explicit_axes(_mesh_of(operands)))


def has_several_auto_devices(operands: PyTree) -> bool:
    """As far as tracing can tell: a `jit` may also get its mesh from `in_shardings` alone."""
    mesh = _mesh_of(operands)
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def _mesh_of(operands: PyTree) -> Mesh:
    meshes = (
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands)),
    )
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _traced(function: _Pass, operands: PyTree, options: Hashable) -> tuple[core.ClosedJaxpr, PyTree]:
    """The program without the operands' mesh, and its results' types."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    return jax.make_jaxpr(lambda x: function(x, options), return_shape=True)(shapes)


def _call(launch: Launch, operands: PyTree, options: Hashable, results: PyTree) -> _Call:
    tables = (
        axes(operands, options) if callable(axes) else axes
        for axes in (launch.operand_axes, launch.result_axes)
    )
    named_operands, named_results = map(_named, (operands, results), tables)
    signature = Signature(named_operands, named_results, launch.anchors, launch.units(operands, options))
    trees = jax.tree.structure(operands), jax.tree.structure(results)
    return _Call(launch, options, signature, *trees, jax_internals.interpreting_kernels())


def _named(arrays: PyTree, table: AxesTable) -> tuple[Array, ...]:
    named = [
        Array(*entry_at(table, (key.name for key in path if hasattr(key, "name"))), x.shape, x.dtype)
        for path, x in jax.tree.leaves_with_path(arrays)
    ]
    assert all(len(array.axes) == len(array.shape) for array in named), named
    return tuple(named)


def _abstract_eval(
    *operands: jax.core.ShapedArray, call: _Call, kernel: core.ClosedJaxpr
) -> tuple[Sequence[jax.core.ShapedArray], frozenset[core.Effect]]:
    """Results are on the operands' mesh and, inside `shard_map`, vary wherever one of them does."""
    varying = frozenset().union(*(x.manual_axis_type.varying for x in operands))
    like = max(operands, key=lambda x: not x.sharding.mesh.empty)
    results = [
        like.update(
            shape=x.shape,
            dtype=x.dtype,
            weak_type=False,
            sharding=like.sharding.update(spec=jax.P(*[None] * x.ndim)),
            manual_axis_type=like.manual_axis_type.update(varying=varying),
        )
        for x in kernel.out_avals
    ]
    return results, jax_internals.ordered_effects(kernel)


@standard_promotion()
def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    call: _Call,
    kernel: core.ClosedJaxpr,
    on_gpu: bool,
    partitionable: bool,
) -> Sequence[mlir.ir.Value]:
    """Only now is it known whether the computation is on a GPU at all, and whether an Auto mesh divides it."""
    function: Callable[..., Sequence[jax.Array]]
    if not call.launch.exports_kernel and jax_internals.lowering_for_export(ctx):
        function = functools.partial(call.flat, call.launch.definition)
    elif partitionable and jax_internals.lowering_for_auto_mesh(ctx):
        function = call.run_on_auto_mesh
    elif on_gpu or call.interpreted:
        jax_internals.speed_up_mosaic()
        function = core.jaxpr_as_fun(kernel)
    else:
        function = functools.partial(call.flat, call.launch.definition)

    def observed(*leaves: jax.Array) -> Sequence[jax.Array]:
        if (observe := observer.get()) and call.launch.tunable:
            observe(call.launch, call.options, call.operand_tree.unflatten(leaves))
        return function(*leaves)

    ctx.avals_in = kernel.in_avals  # Without their mesh, as the kernel was traced.
    with call.launch._integer_width():
        return mlir.lower_fun(observed)(ctx, *operands)


@standard_promotion()
def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: _Call, kernel: core.ClosedJaxpr
) -> tuple[Sequence[jax.Array], list[int]]:
    operands = [
        x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)
    ]
    if any(axis is not None and not len(x) for x, axis in zip(operands, axes, strict=True)):
        return [jnp.zeros((0, *x.shape), x.dtype) for x in kernel.out_avals], [0] * len(kernel.out_avals)
    run = functools.partial(call.flat, call.launch)
    results = run_mapped(
        run, call.signature, call.launch.per_example, operands, [axis is not None for axis in axes]
    )
    return results, [0] * len(results)


def _refuse_higher_order(*args: object, **params: object) -> NoReturn:
    raise TypeError(
        "jax_cluster's kernels have first-order reverse-mode gradients only; "
        'for jvp and higher orders pass implementation="xla"'
    )


def _primitive(name: str, partitionable: bool) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    # JAX would look into the kernel's jaxpr for composite operations, such as `searchsorted`. `_lower` expands those.
    primitive.is_high = lambda *operands, **params: False  # type: ignore[method-assign]
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_effectful_abstract_eval(_abstract_eval)
    for platform in (None, "cuda"):
        rule = functools.partial(_lower, on_gpu=platform == "cuda", partitionable=partitionable)
        mlir.register_lowering(primitive, rule, platform=platform)
    batching.primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _refuse_higher_order
    if partitionable:
        jax_internals.require_devices_when_lowering(primitive)
    return primitive


# Asking for the devices keeps a program from being exported for an abstract mesh, so only one of the two does.
_partitionable_p = _primitive("jax_cluster_launch", partitionable=True)
_manual_p = _primitive("jax_cluster_manual_launch", partitionable=False)
