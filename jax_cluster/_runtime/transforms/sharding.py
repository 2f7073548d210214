"""Runs a launch on each device's shard, under Explicit and Auto meshes alike."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from jax_cluster._runtime import jax_internals
from jax_cluster._runtime.promotion import standard_promotion
from jax_cluster._runtime.transforms.signature import Array, Axis, Signature
from jax_cluster._runtime.types import Mesh

MeshAxes = tuple[str, ...]
# Takes the mesh axes over which the contracted axis is split, then the shards.
RunShard = Callable[..., Sequence[jax.Array]]
_Shapes = Sequence[jax.ShapeDtypeStruct]
# The mesh, the function of the shards, and the shardings of the results and of the operands.
_Partition = tuple[Mesh, RunShard, Sequence[NamedSharding], Sequence[NamedSharding]]

# Earlier ones win a mesh axis.
_SPLITTABLE = ("batch", "group", "head", "expert", "row", "column", "contracted")


@dataclasses.dataclass(frozen=True)
class Split:
    """Which mesh axes divide each named axis of a launch."""

    signature: Signature
    mesh: Mesh
    mesh_axes: dict[Axis, MeshAxes]

    @classmethod
    def following(
        cls, signature: Signature, mesh: Mesh, given: Iterable[tuple[Array, PartitionSpec]]
    ) -> "Split":
        """Keeps as much of the `given` shardings as the kernel allows, preferring the earlier ones."""
        wishes = [
            (array.name not in signature.anchors, axis, (names,) if isinstance(names, str) else names)
            for array, spec in given
            for axis, names in zip(array.axes, spec.partitions, strict=False)
            if names and axis in _SPLITTABLE
        ]
        chosen: dict[Axis, MeshAxes] = {}
        for _, axis, wish in sorted(wishes, key=lambda wish: (wish[0], _SPLITTABLE.index(wish[1]))):
            free = tuple(name for name in wish if not any(name in taken for taken in chosen.values()))
            if axis not in chosen and free and _can_split(signature, axis, _count(mesh, free)):
                chosen[axis] = free
        return cls(signature, mesh, chosen)

    def spec(self, array: Array) -> PartitionSpec:
        return PartitionSpec(
            *(self.mesh_axes[axis] if self._divides(array, axis) else None for axis in array.axes)
        )

    @standard_promotion()
    def run(self, run_shard: RunShard, *shards: jax.Array) -> list[jax.Array]:
        """The results' shards, from the operands'."""
        operands = map(self._own_part, shards, self.signature.operands)
        results = run_shard(self.mesh_axes.get("contracted", ()), *operands)
        return list(map(self._summed, results, self.signature.results))

    def _divides(self, array: Array, axis: Axis) -> bool:
        return axis in self.mesh_axes and array.size(axis) % _count(self.mesh, self.mesh_axes[axis]) == 0

    def _shared_axes(self, array: Array) -> list[Axis]:
        """Where several devices use one index, as with fewer key heads than devices."""
        return [axis for axis in self.mesh_axes if not self._divides(array, axis)]

    def _own_index(self, array: Array, axis: Axis) -> jax.Array:
        return lax.axis_index(self.mesh_axes[axis]) // (
            _count(self.mesh, self.mesh_axes[axis]) // array.size(axis)
        )

    def _own_part(self, x: jax.Array, array: Array) -> jax.Array:
        for axis in self._shared_axes(array):
            if array.size(axis) > 1:
                x = lax.dynamic_slice_in_dim(x, self._own_index(array, axis), 1, array.axes.index(axis))
        return x

    def _summed(self, x: jax.Array, array: Array) -> jax.Array:
        """To a result at a shared index, such as a gradient, each device has a part to add."""
        shared = [axis for axis in self._shared_axes(array) if axis != "contracted"]  # The launch sums that.
        for axis in shared:
            if array.size(axis) > 1:
                shape = [array.size(axis) if name == axis else 1 for name in array.axes]
                x = jnp.where(
                    jnp.arange(array.size(axis)).reshape(shape) == self._own_index(array, axis), x, 0
                )
        over = tuple(name for axis in shared for name in self.mesh_axes[axis])
        if over and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4:
            x = x.astype(jnp.float32)
        return (lax.psum(x, over) if over else x).astype(array.dtype)


def _count(mesh: Mesh, mesh_axes: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in mesh_axes)


def _can_split(signature: Signature, axis: Axis, shards: int) -> bool:
    def allows(array: Array, is_result: bool) -> bool:
        size = array.size(axis)
        if size % shards == 0:
            return True
        if array.is_pool:  # Slicing one would copy it, and its replicas must all get the same writes.
            return size == 1 and not is_result
        return shards % size == 0

    return (
        signature.size(axis) % (shards * signature.units.get(str(axis), 1)) == 0
        and all(allows(array, False) for array in signature.operands)
        and all(allows(array, True) for array in signature.results)
    )


def on_explicit_mesh(
    run_shard: RunShard, signature: Signature, mesh: Mesh, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """The shardings are in the operands' types, so the split is known while tracing."""
    specs = (jax.typeof(x).sharding.spec for x in operands)
    split = Split.following(signature, mesh, zip(signature.operands, specs, strict=True))
    in_specs = tuple(map(split.spec, signature.operands))
    return jax.shard_map(
        lambda *shards: split.run(run_shard, *shards),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=list(map(split.spec, signature.results)),
        axis_names=jax_internals.explicit_axes(mesh),
    )(*(jax.reshard(x, NamedSharding(mesh, spec)) for x, spec in zip(operands, in_specs, strict=True)))


def on_auto_mesh(run_shard: RunShard, signature: Signature, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """XLA chooses the shardings, and calls back for the split while it compiles."""

    def partition(mesh: Mesh, operand_shapes: _Shapes, result_shapes: _Shapes) -> _Partition:
        shapes = [*zip(signature.results, result_shapes, strict=True)]
        shapes += zip(signature.operands, operand_shapes, strict=True)
        split = Split.following(signature, mesh, [(array, shape.sharding.spec) for array, shape in shapes])
        return (
            mesh,
            lambda *shards: split.run(run_shard, *shards),
            [NamedSharding(mesh, split.spec(array)) for array in signature.results],
            tuple(NamedSharding(mesh, split.spec(array)) for array in signature.operands),
        )

    @custom_partitioning
    def partitioned(*whole: jax.Array) -> list[jax.Array]:
        results = zip(run_shard((), *whole), signature.results, strict=True)
        return [x.astype(array.dtype) for x, array in results]

    rule, factor_sizes = _propagation_rule(signature)
    partitioned.def_partition(partition, sharding_rule=rule, **factor_sizes)
    return partitioned(*operands)


def _propagation_rule(signature: Signature) -> tuple[str, dict[str, int]]:
    """Shardings spread between splittable axes of one name and size, and from an axis to that of its units.

    Every other axis is a factor to itself. Also returns the sizes of the factors that XLA cannot tell.
    """
    sizes = {}

    def factor(axis: Axis, size: int) -> str:
        unit = signature.units.get(str(axis), 1)
        if unit == 1 or size != signature.size(axis) or size % unit or size == unit:
            return f"{axis}_{size}"
        sizes[f"unit_of_{axis}"] = unit
        return f"({axis}_{size // unit} unit_of_{axis})"

    factors = [
        " ".join(
            factor(axis, size) if axis in _SPLITTABLE else f"whole_{index}_{position}"
            for position, (axis, size) in enumerate(zip(array.axes, array.shape, strict=True))
        )
        for index, array in enumerate(signature.arrays)
    ]
    count = len(signature.operands)
    return f"{', '.join(factors[:count])} -> {', '.join(factors[count:])}", sizes


def varying_alike[Tree](operands: Tree) -> Tree:
    """Inside `shard_map`, marks each operand as varying wherever any does, so that JAX sums its gradient."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(operands)]
    anywhere = frozenset().union(*varying)

    def mark(x: jax.Array) -> jax.Array:
        missing = anywhere - jax.typeof(x).manual_axis_type.varying
        return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return jax.tree.map(mark, operands)


def replicated(x: jax.Array) -> jax.Array:
    """On an Explicit mesh, all of `x` on every device."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x


def sharded_like_rows(values: jax.Array, x: jax.Array) -> jax.Array:
    """On an Explicit mesh, gives one value for each of `x`'s rows the sharding of those rows."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return values
    return jax.reshard(values, sharding.update(spec=PartitionSpec(*sharding.spec[: values.ndim])))


def sharded_like[Tree](gradients: Tree, primals: Tree) -> Tree:
    """On an Explicit mesh a backward rule must give each gradient its primal's sharding."""

    def match(gradient: jax.Array | None, primal: jax.Array) -> jax.Array | None:
        if gradient is None or not jax.typeof(primal).sharding.mesh.explicit_axes:
            return gradient
        return jax.reshard(gradient, jax.typeof(primal).sharding)

    return jax.tree.map(match, gradients, primals, is_leaf=lambda x: x is None)
