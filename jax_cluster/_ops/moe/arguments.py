"""The checks of `moe_mlp`'s arguments."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_cluster._ops.matmul import arguments as dense
from jax_cluster._ops.matmul import blocks
from jax_cluster._ops.moe.operands import WEIGHTS, Layer, Operands
from jax_cluster._ops.quantize.array import Quantized, with_leading_axes
from jax_cluster._ops.ragged_dot.arguments import first_index
from jax_cluster._runtime.arguments import FLOATS, Integers, check_shape, saturated_int32, wide_floats
from jax_cluster._runtime.dispatch import Implementation


def operands(
    given: dict[str, ArrayLike | Quantized | None],
    experts: Integers,
    first_expert: Integers,
    transpose_w: bool,
    implementation: Implementation,
) -> Operands:
    """`given` has the fields of `Layer`, as the caller shaped them."""
    arrays: dict[str, Any] = {
        name: value if isinstance(value, Quantized) else wide_floats(name, value)
        for name, value in given.items()
        if value is not None
    }
    for name in Layer._fields:
        if name not in WEIGHTS:
            dense.refuse_quantized(name, arrays.get(name))
        if name not in arrays and name not in Layer._field_defaults:
            raise TypeError(f"{name} must be a floating-point array; got None")
    factors = {name: arrays[name] for name in ("x", *WEIGHTS)}
    arrays |= zip(factors, dense.factors("moe_mlp", implementation, **factors), strict=True)
    if not arrays["x"].ndim:
        raise ValueError("x must have shape [..., D]; got a scalar")

    *tokens, width = arrays["x"].shape
    order = -1 if transpose_w else 1
    count, *matrix = check_shape("w_gate", arrays["w_gate"], ("E", *(width, "F")[::order])).shape
    _, hidden = matrix[::order]
    ids = check_shape("experts", saturated_int32("experts", experts), (*tokens, "k"))
    shapes = {
        "weights": ids.shape,
        "w_up": (count, *matrix),
        "w_down": (count, *matrix[::-1]),
        "bias_gate": (count, hidden),
        "bias_up": (count, hidden),
        "bias_down": (count, width),
    }
    for name in shapes.keys() & arrays.keys():
        check_shape(name, arrays[name], shapes[name])

    def by_token(x: jax.Array) -> jax.Array:
        outer = tokens[:1] if len(tokens) > 1 else []
        return x.reshape(1, math.prod(outer), math.prod(tokens[len(outer) :]), x.shape[-1])

    layer = Layer(
        **{
            name: by_token(x) if name in ("x", "weights") else with_leading_axes(x, 1)
            for name, x in arrays.items()
        }
    )
    return Operands.of(layer, by_token(_counted_from(first_expert, ids, count)), transpose_w)


def for_kernel(layer: Layer) -> Layer:
    is_quantized = lambda x: isinstance(x, Quantized)
    taken = lambda x: x if is_quantized(x) or x.dtype in FLOATS else x.astype(jnp.float32)
    return jax.tree.map(taken, layer, is_leaf=is_quantized)


def weight_obstacle(layer: Layer, transpose_w: bool) -> str | None:
    causes = (
        blocks.obstacle(("x", name), layer.x, w, (False, transpose_w))
        for name in WEIGHTS
        if isinstance(w := getattr(layer, name), Quantized)
    )
    return next(filter(None, causes), None) or blocks.pair_obstacle(layer.w_gate, layer.w_up)


def _counted_from(first_expert: Integers, experts: jax.Array, count: int) -> jax.Array:
    first = first_index("first_expert", first_expert)
    own = experts - first  # Where this wraps, it either is negative or comes from an id below the first.
    return jnp.where((experts >= first) & (own >= 0) & (own < count), own, -1)
