"""Training in float8: the factors of a product, and of its two gradients, from 16-bit operands.

"float8_blocks" is DeepSeek-V3's recipe (DeepSeek-AI, 2024). In every product both factors have the contracted axis
last, and the gradients take each operand as it is quantised along its other axis.
"""

import dataclasses
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_cluster._ops.matmul.operands import FLOAT32, Operands, Options
from jax_cluster._ops.quantize.launch import BothWays, both_ways

# From the name of an operand, and two factors as `a @ b.T` takes them, to that operand's gradient.
Gradient = Callable[[str, Operands], jax.Array]


def for_product(
    x: Operands, options: Options, wanted: Container[str]
) -> tuple[Operands, Options, dict[str, jax.Array]]:
    """The launch's arguments, and the factors that the `wanted` gradients take, under names that end in "_across"."""
    factors, across = dict[str, Any](), dict[str, Any]()
    for name in ("a", "b", "b2"):
        if (operand := getattr(x, name)) is not None:
            is_weight = name != "a"
            order = 1 if (options.transpose_b if is_weight else not options.transpose_a) else -1
            is_kept = any(other in wanted for other in (["a"] if is_weight else ["b", "b2"]))
            ways = _both_ways(operand, options, *(True, is_kept)[::order], is_weight=is_weight)
            factors[name], across[f"{name}_across"] = ways[::order]
    return x._replace(**factors), launched(options), across


def launched(options: Options) -> Options:
    return dataclasses.replace(options, transpose_a=False, transpose_b=True, recipe=None)


def operand_gradients(
    d_sums: list[jax.Array],
    saved: Mapping[str, Any],
    wanted: Container[str],
    options: Options,
    gradient: Gradient,
) -> dict[str, jax.Array]:
    def quantized(d: jax.Array, weight: str) -> BothWays:
        # It keeps the range, and the bits that count.
        d = d.astype(jnp.bfloat16) if d.dtype == FLOAT32 else d
        return _both_ways(d, options, "a" in wanted, weight in wanted, is_weight=False)

    cotangents = {name: quantized(d, name) for name, d in zip(("b", "b2"), d_sums, strict=False)}
    gradients = {}
    if "a" in wanted:
        terms = [(d.plain, saved[f"{name}_across"]) for name, d in cotangents.items()]
        gradients["a"] = gradient("a", _factors(terms, options.transpose_a))
    for name, d in cotangents.items():
        if name in wanted:
            gradients[name] = gradient(
                name, _factors([(saved["a_across"], d.transposed)], options.transpose_b)
            )
    return gradients


def _factors(terms: list[tuple[Any, Any]], transposed: bool) -> Operands:
    return Operands(*(factor for term in terms for factor in term[:: -1 if transposed else 1]))


def _both_ways(x: jax.Array, options: Options, plain: bool, transposed: bool, *, is_weight: bool) -> BothWays:
    in_blocks = options.recipe == "float8_blocks"
    return both_ways(
        x, (plain, transposed), in_blocks=in_blocks, is_square=is_weight, on_kernel=options.on_kernel
    )
