"""A batch that is packed by `query_starts`. Its examples lie end to end here, as do their sequences and tokens."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_cluster._ops.decode.operands import Operands
from jax_cluster._runtime.arguments import cdiv
from jax_cluster._runtime.transforms.signature import per_example

_PER_EXAMPLE = ("layer", "k_scale", "v_scale", "scale", "window", "sinks", "out_scale")
_LONGEST_REDUCED = 1024


class Packing:
    """Sequence s has the `counts[s]` tokens from `starts[s]` on."""

    def __init__(self, x: Operands) -> None:
        assert x.query_starts is not None and x.page_table is not None
        examples, tokens = x.query.shape[:2]
        bounds = _running_max(per_example(x.query_starts, examples).clip(0, tokens))
        bounds += tokens * jnp.arange(examples, dtype=jnp.int32)[:, None]
        self.starts, self.counts = bounds[:, :-1].ravel(), jnp.diff(bounds).ravel()
        self.lengths = jnp.maximum(per_example(x.lengths, examples).ravel(), 0)
        self.page_table = lax.collapse(per_example(x.page_table, examples), 0, 2)
        self._tokens = jnp.arange(examples * tokens, dtype=jnp.int32)

    def token_owners(self) -> tuple[jax.Array, jax.Array]:
        """Each token's sequence, and its index among that one's new tokens, or -1 if it belongs to none."""
        owners = _run_of(self._tokens, self.starts + self.counts)
        index = self._tokens - self.starts[owners]
        return owners, jnp.where((index >= 0) & (index < self.counts[owners]), index, -1)

    def token_slots(self) -> jax.Array:
        """Negative for a token of no sequence."""
        owners, index = self.token_owners()
        return jnp.where(index >= 0, (self.lengths - self.counts)[owners] + index, -1)


def _running_max(x: jax.Array) -> jax.Array:
    """Along the rows. For short ones XLA makes one small kernel of a reduction, and repeats `cummax` in each use."""
    if not isinstance(x.shape[1], int) or x.shape[1] > _LONGEST_REDUCED:
        return lax.cummax(x, axis=1)
    return x[:, None, :].max(axis=2, where=jnp.tri(x.shape[1], dtype=bool)[None], initial=0)


def _run_of(indices: jax.Array, ends: jax.Array) -> jax.Array:
    """For each index, the first of some consecutive runs that ends after it, or else the last."""
    return (ends[:-1] <= indices[:, None]).sum(axis=1, dtype=jnp.int32)


def in_chunks(
    x: Operands, attend: Callable[[Operands], tuple[jax.Array, jax.Array]]
) -> tuple[jax.Array, jax.Array]:
    """The output and the residual, by an `attend` for batches that are not packed.

    Padding each sequence to all the tokens would square the work. So sequences are cut into chunks of the mean size,
    of which there are at most twice as many, and each chunk is a sequence that ends with its last token.
    """
    packing, (sequences,) = Packing(x), x.lengths.shape[1:]
    size, count = cdiv(x.query.shape[1], sequences), packing.starts.shape[0]
    chunk_counts = cdiv(packing.counts, size)
    ends = jnp.cumsum(chunk_counts, dtype=jnp.int32)
    first_chunks, chunks = ends - chunk_counts, jnp.arange(2 * count, dtype=jnp.int32)
    owners = _run_of(chunks, ends)
    before = jnp.minimum((chunks - first_chunks[owners]) * size, packing.counts[owners])
    held = jnp.minimum(packing.counts[owners] - before, size)
    rows = (packing.starts[owners] + before)[:, None] + jnp.arange(size, dtype=jnp.int32)
    shared = {name: getattr(x, name) for name in _PER_EXAMPLE}

    def of_chunks(operand: jax.Array) -> jax.Array:
        examples, own_sequences, _, tokens, _ = operand.shape
        example, sequence = (y[:, None] for y in jnp.divmod(owners, sequences))
        token = (rows - example * x.query.shape[1]).clip(0, tokens - 1)[:, :tokens]
        example //= len(x.query) // examples
        return operand[example, sequence % own_sequences, :, token].swapaxes(1, 2)[:, None]

    output, residual = attend(
        x._replace(
            query=lax.collapse(x.query, 0, 2).at[rows].get(mode="clip"),
            lengths=(packing.lengths - packing.counts)[owners] + before + held,
            page_table=packing.page_table[owners],
            query_lengths=held,
            query_starts=None,
            score_operands=jax.tree.map(of_chunks, x.score_operands),
            mask_operands=jax.tree.map(of_chunks, x.mask_operands),
            **jax.tree.map(lambda y: per_example(y, count)[owners], shared),
        )
    )

    owners, index = (y.reshape(x.query.shape[:2]) for y in packing.token_owners())
    place, is_owned = (first_chunks[owners] + index // size, index % size), (index >= 0)[..., None]
    return (
        jnp.where(is_owned[..., None], output[place], 0),
        jnp.where(is_owned, residual[place], residual_without_keys(x)),
    )


def residual_without_keys(x: Operands) -> jax.Array:
    sinks = -jnp.inf if x.sinks is None else per_example(x.sinks, x.query.shape[0])[:, None]
    return jnp.full(x.query.shape[:3], sinks, jnp.float32)
