"""The paged kernel's tiles and stages, and which calls it cannot take."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_cluster._cache import pools
from jax_cluster._cache.handlers import MOST_COUNT, count_obstacle
from jax_cluster._ops.attention.kernel.tiles import round_up
from jax_cluster._ops.decode.kernel.paged.rows import QueryRows
from jax_cluster._ops.decode.operands import Operands, Options, has_functions, output_shape
from jax_cluster._pipeline.paged import Paging
from jax_cluster._pipeline.registers import PANEL, ROWS, STRIP
from jax_cluster._pipeline.roles import Registers
from jax_cluster._runtime.hardware import target_device

_MOST_OUTPUT_COLUMNS = 256  # Of one warpgroup: half of its registers.
_BARRIER_BYTES = 1024
# A tile of weights, and its rows' two statistics, which are padded.
_HANDOVER_BYTES = 2 * ROWS * ROWS + 2 * 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The widths are head dimensions in whole panels."""

    rows: QueryRows
    paging: Paging
    key_width: int
    value_width: int
    key_tile: int
    is_latent: bool
    is_wide: bool  # Two warpgroups share 64 rows, and divide the output's columns.
    stages: tuple[int, ...]  # Of each pool.
    query_stages: int
    raw_stages: int  # Of an 8-bit cache's tiles before they are widened, and otherwise 0.

    @property
    def consumers(self) -> int:
        return 2 if self.is_wide else self.rows.blocks

    @property
    def registers(self) -> Registers | None:
        """The producers hold a tile's pages, or a piece of a tile that they widen."""
        if self.consumers == 1:
            return None
        if self.raw_stages:
            return Registers(72, 216) if self.key_tile == 128 else Registers(56, 224)
        return Registers(40, 232) if self.key_tile == 128 or self.is_wide else Registers(24, 240)

    @property
    def shared_memory(self) -> int:
        widths = [self.key_width] if self.is_latent else [self.key_width, self.value_width]
        per_key = sum(
            2 * stages * x + self.raw_stages * round_up(x, 2 * PANEL)
            for stages, x in zip(self.stages, widths, strict=True)
        )
        queries = 2 * self.query_stages * self.rows.count * self.key_width
        return queries + self.key_tile * per_key + self.is_wide * _HANDOVER_BYTES + _BARRIER_BYTES

    @property
    def name(self) -> str:
        kind = "latent" if self.is_latent else "paged"
        return f"{kind}_{self.rows.count}x{self.key_tile}_stages{'x'.join(map(str, self.stages))}"


def plan_of(x: Operands, options: Options) -> Plan:
    """The deepest pipelines that fit, or else the shallowest."""
    (_, tokens, heads, head_dim), value_dim = x.query.shape, output_shape(x, options)[3]
    is_wide = x.v is None or value_dim > _MOST_OUTPUT_COLUMNS
    value_width = round_up(value_dim, 2 * PANEL if is_wide else PANEL)
    key_width = max(round_up(head_dim, PANEL), value_width if x.v is None else 0)
    key_tile = 64 if is_wide or key_width > 128 or has_functions(x) else 128

    group = heads // pools.kv_heads_of(x.k, options.layout)
    rows = QueryRows(heads=max(size for size in range(1, ROWS + 1) if group % size == 0), blocks=1)
    if not is_wide and tokens > rows.block_tokens:
        rows = dataclasses.replace(rows, blocks=2)
    page_size = pools.page_size_of(x.k, options.layout)
    has_one_page = pools.capacity_of(x.k, options.layout, x.page_table) == page_size
    paging = Paging(x.k.shape[-4], page_size, key_tile if has_one_page else math.gcd(page_size, key_tile))

    # Values are held longer than keys, so they gain more from a third stage.
    depths = ((2, 2), (1, 1)) if is_wide else ((4, 4), (3, 3), (2, 3), (2, 2))
    choices = itertools.product((2, 1) if x.k.dtype.itemsize == 1 else (0,), (2, 1), depths)
    plans = [
        Plan(
            rows=rows,
            paging=paging,
            key_width=key_width,
            value_width=value_width,
            key_tile=key_tile,
            is_latent=x.v is None,
            is_wide=is_wide,
            stages=stages[: 1 if x.v is None else 2],
            query_stages=query_stages,
            raw_stages=raw_stages,
        )
        for raw_stages, query_stages, stages in choices
    ]
    if is_wide:  # Its steps are long, and its work items few.
        plans.sort(key=lambda plan: (-plan.raw_stages, -plan.stages[0]))
    limit = target_device().shared_memory_per_block
    return next((plan for plan in plans if plan.shared_memory <= limit), plans[-1])


def obstacle(x: Operands, options: Options) -> str | None:
    """Why the kernel cannot take this call, if it cannot."""
    head_dim, value_dim = x.query.shape[3], output_shape(x, options)[3]
    if x.query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the query is {x.query.dtype}, not bfloat16 or float16"
    if x.k.dtype != x.query.dtype and x.k.dtype.itemsize > 1:
        return f"the cache is {x.k.dtype}, not {x.query.dtype} like the query, float8_e4m3fn or int8"
    if options.score_mod and options.score_mod.obstacle:
        return options.score_mod.obstacle
    if head_dim % 16:
        return f"the head dimension is {head_dim}, not a multiple of 16"
    if value_dim % STRIP or value_dim > 2 * _MOST_OUTPUT_COLUMNS:
        return f"a value has {value_dim} numbers, not a multiple of {STRIP} up to {2 * _MOST_OUTPUT_COLUMNS}"
    plan, limit = plan_of(x, options), target_device().shared_memory_per_block
    if plan.paging.run % STRIP:
        return f"the page size is {plan.paging.page_size}, not a multiple of {STRIP}"
    if plan.shared_memory > limit:
        return (
            f"the head dimension is {head_dim}, at which a {x.k.dtype} cache needs {plan.shared_memory} bytes of "
            f"shared memory, and a block has {limit}"
        )
    if (capacity := pools.capacity_of(x.k, options.layout, x.page_table)) > MOST_COUNT:
        return f"a sequence has room for {capacity} tokens, more than {MOST_COUNT}"
    return size_obstacle(x, options, plan)


def size_obstacle(x: Operands, options: Options, plan: Plan) -> str | None:
    """Those that `vmap` can bring about."""
    if (rows := most_tiles(x, plan) * plan.rows.count * fixed_parts(x, options, plan)) > MOST_COUNT:
        return f"the tiles of queries, once for each of num_splits, have {rows} rows, more than {MOST_COUNT}"
    if (
        x.page_table is not None
        and (entries := len(x.query) * math.prod(x.page_table.shape[1:])) > MOST_COUNT
    ):
        return f"the page table has {entries} entries, more than {MOST_COUNT}"
    for operand in jax.tree.leaves((x.score_operands, x.mask_operands)):
        if (rows := len(x.query) * math.prod(operand.shape[1:4])) > MOST_COUNT:
            return f"a value of score_mod or mask_mod has {rows} rows, more than {MOST_COUNT}"
    return count_obstacle(x.query, x.k, options.layout, appends=False)


def most_tiles(x: Operands, plan: Plan) -> int:
    """Of queries, in the whole call. Each sequence of a packed batch may end in a partial one."""
    examples, tokens, heads, _ = x.query.shape
    partial = 0 if x.query_starts is None else x.lengths.shape[1] - 1
    return examples * min(pl.cdiv(tokens, plan.rows.tokens) + partial, tokens) * (heads // plan.rows.heads)


def most_steps(x: Operands, options: Options, plan: Plan) -> int:
    return pl.cdiv(pools.capacity_of(x.k, options.layout, x.page_table), plan.key_tile)


def fixed_parts(x: Operands, options: Options, plan: Plan) -> int:
    """`num_splits`, or 1 without it. More parts than steps would all be empty."""
    return min(options.num_splits or 1, most_steps(x, options, plan))
