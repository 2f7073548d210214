"""The two forms to which every grouped product, forward or backward, is reduced. Both take matmul's operands.

| Form               | a                | b                | For each group                       | Result           |
| Ragged rows        | [batch, 1, M, K] | [batch, G, K, N] | a[rows] @ b[group], and its epilogue | [batch, 1, M, N] |
| Ragged contraction | [batch, 1, M, K] | [batch, 1, M, N] | a[rows].T @ b[rows]                  | [batch, G, K, N] |
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jax_cluster._ops.matmul import operands as dense
from jax_cluster._ops.ragged_dot.groups import Groups
from jax_cluster._runtime.tuning.tunable import KeyParts

Factors = dense.Operands
Results = dense.Results
ROW_FACTORS = ("a", "a2")  # With ragged rows, every other operand has an entry for each group.


class Operands(NamedTuple):
    factors: Factors
    groups: Groups
    row_numbers: jax.Array  # [1, M]. They count from 0, and so tell each device of a mesh which rows it has.
    # [batch, M]. With ragged rows, row i is then `a`'s row `sources[i]`, which must be one of its rows.
    sources: jax.Array | None = None

    @property
    def batch(self) -> int:
        return max(map(len, jax.tree.leaves((self.factors, self.groups, self.sources))))

    @property
    def own_groups(self) -> Groups:
        """Counted from this device's first row, and cut to its rows."""
        rows = self.row_numbers.shape[1]
        return Groups._make((bounds - self.row_numbers[:, :1]).clip(0, rows) for bounds in self.groups)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(dense.Options):
    """With `transpose_a` the form is a ragged contraction."""

    precision: lax.PrecisionLike = None
    widens_to: np.dtype | None = (
        None  # That of the forward pass's rows, for a float32 cotangent by a `Quantized`.
    )


def result_shape(x: Operands, options: Options) -> tuple[int, int, int, int]:
    m, n, _ = dense.dimensions(x.factors, options)
    return (x.batch, x.groups.number, m, n) if options.transpose_a else (x.batch, 1, x.row_numbers.size, n)


def tuning_keys(x: Operands, options: Options) -> list[KeyParts]:
    key, *_ = dense.tuning_keys(x.factors, options)
    key = {**key, "groups": x.groups.starts.shape}
    if x.sources is None:
        return [key]
    gathered_first = f"{x.factors.a.dtype}{[x.batch, 1, x.sources.shape[1], x.factors.a.shape[3]]}"
    return [key | {"sources": x.sources}, key | {"a": gathered_first}]
