"""The way from tokens to rows in the order of their experts, and back. A token has a row for each of its choices."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_cluster._ops.moe.operands import Layer, Operands
from jax_cluster._ops.ragged_dot.groups import Groups
from jax_cluster._runtime.transforms.signature import per_example


class Routing(NamedTuple):
    """Rows whose expert is elsewhere come last, in no group. Arrays of rows are `[batch, 1, rows, ...]`."""

    groups: Groups
    choice_of_row: jax.Array  # [batch, rows], counted over all tokens.
    row_of_choice: jax.Array  # [batch, sequence, token, k]
    is_here: jax.Array  # Likewise.

    @classmethod
    def of(cls, experts: jax.Array, count: int) -> "Routing":
        is_here, rows = (experts >= 0) & (experts < count), math.prod(experts.shape[1:])

        def sort(keys: jax.Array) -> tuple[jax.Array, ...]:
            numbers = jnp.arange(rows, dtype=jnp.int32)
            _, choices = lax.sort_key_val(keys, numbers)
            bounds = (keys < jnp.arange(count + 1, dtype=jnp.int32)[:, None]).sum(1, jnp.int32)
            return bounds, choices, jnp.zeros_like(choices).at[choices].set(numbers, unique_indices=True)

        keys = jnp.where(is_here, experts, count).reshape(len(experts), rows)
        bounds, choice_of_row, row_of_choice = jax.vmap(sort)(keys)
        return cls(Groups.between(bounds), choice_of_row, row_of_choice.reshape(experts.shape), is_here)

    @property
    def token_of_row(self) -> jax.Array:
        return self.choice_of_row // self.is_here.shape[-1]

    def tokens_to_rows(self, x: jax.Array) -> jax.Array:
        return _take(lax.collapse(x, 1, 3), self.token_of_row)[:, None]

    def choices_to_rows(self, x: jax.Array) -> jax.Array:
        return _take(lax.collapse(x, 1), self.choice_of_row)[:, None]

    def rows_to_choices(self, x: jax.Array) -> jax.Array:
        return jnp.where(self.is_here, _take(x[:, 0], self.row_of_choice), 0)

    def sum_to_tokens(self, rows: jax.Array, weights: jax.Array | None, dtype: DTypeLike) -> jax.Array:
        """Each token gathers its own rows, so the sum has one order and needs no atomics. Rows in no group are 0."""

        def term(choice: int) -> jax.Array:
            values = _take(rows[:, 0], self.row_of_choice[..., choice]).astype(dtype)
            if weights is None:
                return values
            return values * jnp.where(self.is_here, weights, 0)[..., choice, None].astype(dtype)

        return functools.reduce(jnp.add, map(term, range(self.is_here.shape[-1])))


def on_this_device(x: Operands, batch: int) -> tuple[Layer, Routing]:
    """With the tokens of all `batch` examples. Of the devices that share out F, the first adds `bias_down`."""
    tokens, weights, experts = (per_example(y, batch) for y in (x.layer.x, x.layer.weights, x.experts))
    layer = x.layer._replace(x=tokens, weights=weights, bias_down=on_first_device(x.layer.bias_down, x))
    return layer, Routing.of(experts - x.expert_numbers[0, 0], x.expert_numbers.shape[1])


def on_first_device(values: jax.Array | None, x: Operands) -> jax.Array | None:
    return None if values is None else jnp.where(x.hidden_numbers[0, :1].any(), 0, values)


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    get = lambda x, indices: x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jax.vmap(get)(x, indices)
