"""Arrays of more than 2³¹ elements, in which a small case lies after zeros. An offset that wraps lands among those.

Each takes up to 30 GB. Dense products, attention, grouped products, the loss and decoding have such tests of their own.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import pytest

from jax_cluster import Quantized
from tests.ops.attention.cases import Case
from tests.ops.attention.functions import FunctionCase
from tests.ops.matmul import mlp_cases
from tests.ops.moe import cases as moe_cases
from tests.ops.quantize import cases as quantized_cases


@dataclasses.dataclass(frozen=True)
class Padded:
    case: object
    length: int  # Of the axis that grows. No other has this length.
    elements: int  # For each index of that axis, in the array that is to pass the limit.

    def function(self, implementation, limit):
        """Gives the case's own results, or NaN unless those before them are zero."""
        zeros = 128 * math.ceil(limit / self.elements / 128)  # Whole blocks of scales.

        def grown(x):
            if isinstance(x, Quantized):
                return Quantized(grown(x.values), grown(x.scales), block=x.block)
            widths = [(zeros * (size == self.length), 0, 0) for size in x.shape]
            return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)

        def cut(x):
            if zeros + self.length not in x.shape:
                return x
            before, own = jnp.split(x, [zeros], axis=x.shape.index(zeros + self.length))
            return jnp.where(before.any(), jnp.nan, own)

        def run(*arguments):
            arguments = jax.tree.map(grown, arguments, is_leaf=lambda x: isinstance(x, Quantized))
            results = self.case.function(implementation)(*arguments)
            if "residual" in results and isinstance(self.case, FunctionCase):  # Not zero for any row.
                results["residual"] = results["residual"][zeros:]
            return jax.tree.map(cut, results)

        return run

    def check(self, implementation, limit):
        arguments = self.case.arguments()
        self.case.assert_right(arguments, jax.jit(self.function(implementation, limit))(*arguments))


CASES = {
    "gated_mlp's hidden units": Padded(mlp_cases.Case((150,), 64, 4096), 150, 4096),
    "moe_mlp's tokens": Padded(moe_cases.Case((150,), D=2048, F=64), 150, 2048),
    "4-bit weights": Padded(
        quantized_cases.Case(quantized_cases.GROUPS, 16, 192, 4096, transposed=True, gradients=True),
        192,
        2048,
    ),
    "block-scaled rows": Padded(
        quantized_cases.Case(quantized_cases.SQUARES, 150, 256, 4096, rows=quantized_cases.ROW_BLOCKS),
        150,
        4096,
    ),
    "a recipe's rows": Padded(quantized_cases.RecipeCase("float8_blocks", (150,), 256, 4096), 150, 4096),
    "attention's functions": Padded(
        FunctionCase(Case(B=3, T=256, N=16, K=1), "alibi", "sinks"), 3, 256 * 16 * 128
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_offsets_past_32_bits(name):
    CASES[name].check("kernel", 2**31)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_padding_on_the_definition(name):
    CASES[name].check("xla", 1)
