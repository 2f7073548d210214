"""A product of a 16-bit factor and a float32 cotangent, on tensor cores that take one dtype."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_cluster._ops.matmul.operands import FLOAT32, HALF_DTYPES, float16_unit
from jax_cluster._ops.ragged_dot.operands import Operands, Options, Results
from jax_cluster._runtime.transforms.signature import per_example


def with_float32_factor(
    run: Callable[[Operands, Options], Results], x: Operands, options: Options
) -> Results:
    """Rounds that factor. For float16 it is first scaled into range, with a unit for each sum that it joins."""
    name, dtype = ("b", x.factors.a.dtype) if x.factors.a.dtype in HALF_DTYPES else ("a", x.factors.b.dtype)
    if x.factors.is_quantized:
        assert options.widens_to is not None
        dtype = options.widens_to
    wide = getattr(x.factors, name)
    replaced = lambda values: x._replace(factors=x.factors._replace(**{name: values.astype(dtype)}))
    if dtype != jnp.float16:
        return run(replaced(wide), options)

    wide = per_example(wide, x.batch)
    sizes = jnp.where(jnp.isfinite(wide), jnp.abs(wide), 0)
    group_of_row = per_example(x.own_groups.of_rows(x.row_numbers.size), x.batch)
    # Rows in no group are never read, and their results are zeros.
    by_row = lambda by_group: jnp.take_along_axis(by_group, group_of_row[..., None], 1, "fill", 1)[:, None]
    if options.transpose_a:
        of_groups = functools.partial(jax.ops.segment_max, num_segments=x.groups.number)
        largest = jax.vmap(of_groups)(sizes[:, 0], group_of_row)
        by_group = float16_unit(jnp.maximum(largest, 0))
        unit, of_result = by_row(by_group), jnp.expand_dims(by_group, -1 if name == "a" else -2)
    elif name == "a":
        unit = of_result = float16_unit(sizes.max(-1, keepdims=True))
    else:
        contracted = -1 if options.transpose_b else -2
        unit = float16_unit(sizes.max(contracted, keepdims=True))
        of_result = by_row(unit.squeeze(contracted))
    sums = run(replaced(wide / unit), dataclasses.replace(options, out_dtype=FLOAT32)).out
    return Results((sums * of_result).astype(options.out_dtype))
