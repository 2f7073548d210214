"""Brings quantised factors into the kernel's form. Only their scales and zero points may be rearranged."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_cluster._ops.matmul.kernel.problem import Problem
from jax_cluster._ops.matmul.operands import FLOAT8_DTYPES, FLOAT32, Operands
from jax_cluster._ops.quantize.array import Quantized, full_block, spread
from jax_cluster._pipeline.codes import as_bytes
from jax_cluster._runtime.transforms.signature import per_example


def has_whole_scales_in_two_terms(x: Operands) -> bool:
    """If so, a launch for each term is quicker, since its scales can wait for its epilogue."""
    is_whole = lambda y: isinstance(y, Quantized) and y.dtype in FLOAT8_DTYPES and y.scales.shape[3] == 1
    return all(map(is_whole, x[:4])) and all(y is None for y in x[4:])


def with_whole_scales_apart(x: Operands) -> Operands:
    """In a float8 product, a scale that serves all of the contracted axis can wait for the epilogue."""
    if x.a.dtype not in FLOAT8_DTYPES or x.a2 is not None:
        return x
    batch, changes = x.batch_shape[0], dict[str, jax.Array]()
    for name, earlier in {"a": x.scale_a, "b": x.scale_b, "b2": x.scale_b}.items():
        if isinstance(factor := getattr(x, name), Quantized) and factor.scales.shape[3] == 1:
            own = spread(factor.scales.astype(FLOAT32), (1, 1, full_block(factor)[2], 1), factor.shape)[
                ..., 0
            ]
            if earlier is not None:
                own = jnp.multiply(*(per_example(y, batch, keep_shared=True) for y in (own, earlier)))
            changes |= {name: factor.values, f"scale_{name}": own}
    return x._replace(**changes)


def for_streams(x: Operands, problem: Problem, prepared: Callable[[str, jax.Array], jax.Array]) -> Operands:
    """`prepared(name, array)` for each array. A grid's name is its field's."""

    def operand(name: str, y: jax.Array | Quantized | None) -> jax.Array | Quantized | None:
        if not isinstance(y, Quantized):
            return None if y is None else prepared(name, y)
        depth_is_last = name[0] == "a" or problem.transpose_b
        grids = {
            grid.field: grid.array(y, depth_is_last) for owner, grid in problem.grids if owner == name[0]
        }
        arrays = {field: prepared(field, array) for field, array in grids.items()}
        values = prepared(name, y.values)
        values = values if problem.codes is None else as_bytes(values)
        return y.tree_unflatten(None, (values, arrays["scales"], arrays.get("zero_points")))

    return Operands._make(map(operand, Operands._fields, x))  # type: ignore[arg-type]
