"""Random calls, in which everything that must have no effect is NaN, and their check against the oracle."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import KVCache, decode_attention, decode_step
from tests.ops.decode import oracle
from tests.support.accuracy import assert_accurate, assert_residual

BF16, F16, F32, FP8, INT8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn, jnp.int8

on_both = pytest.mark.parametrize("implementation", ["xla", pytest.param("kernel", marks=pytest.mark.gpu)])


# For NumPy and JAX alike: each takes the library first. Between them they read along each axis.
_TABLE = np.float32(np.random.default_rng(0).normal(size=(7, 61)))
SCORES = {
    "alibi": lambda xp, score, b, n, q, k: score - xp.abs(q - k) * xp.exp2(-4 - xp.float32(n % 5)),
    "tables": lambda xp, score, b, n, q, k: (
        score * xp.asarray(_TABLE)[(b + n) % 7, q % 61] + xp.asarray(_TABLE)[(2 * b + n) % 7, k % 61]
    ),
    "NaN where hidden": lambda xp, score, b, n, q, k: xp.where(k <= q, score + (b + 1) * (k % 3), xp.nan),
    "relative": lambda xp, score, b, n, q, k: score + xp.asarray(_TABLE)[b % 7, (q - k) % 61],
}
MASKS = {
    "sinks": lambda xp, b, n, q, k: (k < 2 + b) | (q - k < 20 + 30 * (n % 3)),
    "documents": lambda xp, b, n, q, k: (q + 5 * b) // 90 == (k + 5 * b) // 90,
    "some rows": lambda xp, b, n, q, k: (q + n) % 3 != 0,
}


def functions_of(case, xp):
    return {
        "score_mod": case.score_mod and functools.partial(SCORES[case.score_mod], xp),
        "mask_mod": case.mask_mod and functools.partial(MASKS[case.mask_mod], xp),
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    lengths: tuple = (333, 1, 70)
    tokens: int = 1
    heads: int = 8
    kv_heads: int = 2
    dim: int = 128
    page_size: int | None = 16  # None for a contiguous cache.
    capacity: int | None = None
    layout: str = "NHD"
    dtype: type = BF16
    cache_dtype: type | None = None
    layers: int | None = None
    scaled: bool = False
    query_lengths: tuple | None = None
    packed: bool = False  # See `packing`.
    joined: bool = False  # A step gets query, key and value as one array.
    value_dim: int | None = None  # Of a latent cache.
    mask: str | None = None  # "tree", "shared tree" or "random".
    window: int | None = None
    soft_cap: float | None = None
    sinks: type | None = None
    scale: float | None = None
    bad_pages: bool = False
    num_splits: int | None = None
    seed: int = 0
    score_mod: str | None = None  # In `SCORES`.
    mask_mod: str | None = None

    def __str__(self):
        changed = {
            f.name: getattr(self, f.name)
            for f in dataclasses.fields(self)
            if getattr(self, f.name) != f.default
        }
        if len(changed.get("lengths", ())) > 6:
            changed["lengths"] = f"{len(self.lengths)} up to {max(self.lengths)}"
        return ",".join(f"{name}={getattr(x, '__name__', x)}" for name, x in changed.items()) or "default"


def normal(rng, shape, dtype, deviation=1.0):
    """Repeating a prime number of values is quick."""
    values = rng.standard_normal(min(math.prod(shape), 262139), np.float32) * deviation
    return np.resize(oracle.stored(values, 1, dtype), shape)


def random_tree(rng, tokens):
    mask = np.eye(tokens, dtype=bool)
    for token in range(1, tokens):
        mask[token] |= mask[rng.integers(token)]
    return mask


def inputs(case):
    """Returns NumPy `query, cache, lengths, page_table`, and the options that may be traced."""
    rng = np.random.default_rng(case.seed)
    batch, lengths = len(case.lengths), np.array(case.lengths, np.int32)
    capacity = case.capacity or max(case.lengths)
    pages, page_size, table = batch, case.page_size or capacity, None
    if case.page_size:
        used = -(-lengths.clip(0, capacity) // page_size)
        pages = used.sum() + 1
        table = rng.choice([-1, pages - 1, pages, 2**31 - 1], (batch, -(-capacity // page_size))).astype(
            np.int32
        )
        table[np.arange(table.shape[1]) < used[:, None]] = rng.permutation(pages - 1)
        if case.bad_pages:
            bad = rng.choice([-1, -(2**31), pages, 2**31 - 1], table.shape)
            table = np.where(rng.random(table.shape) < 0.3, bad, table).astype(np.int32)

    dtype = case.cache_dtype or case.dtype
    page = (case.kv_heads, page_size) if case.layout == "HND" else (page_size, case.kv_heads)
    shape = (*([case.layers] if case.layers else []), pages, *page, case.dim)
    deviation = 40.0 if dtype == INT8 else 1.0
    scales = [None, None]
    if case.scaled or dtype == INT8:
        scale_shape = (case.layers, case.kv_heads) if case.layers else (case.kv_heads,)
        scales = [(rng.uniform(0.5, 1.5, scale_shape) / deviation).astype(np.float32) for _ in "kv"]
    cache = KVCache(*(normal(rng, shape, dtype, deviation) for _ in "kv"), *scales, layout=case.layout)
    if case.value_dim:
        cache = dataclasses.replace(cache, v=None, v_scale=None, value_dim=case.value_dim)

    masks = {
        None: lambda: None,
        "tree": lambda: np.stack([random_tree(rng, case.tokens) for _ in range(batch)]),
        "shared tree": lambda: random_tree(rng, case.tokens),
        "random": lambda: rng.random((batch, case.tokens, case.tokens)) < 0.5,
    }
    options = {
        "layer": case.layers and case.layers // 2,
        "scale": case.scale,
        "query_lengths": case.query_lengths and np.array(case.query_lengths, np.int32),
        "draft_mask": masks[case.mask](),
        "local_window_size": case.window,
        "sinks": case.sinks and normal(rng, (case.heads,), case.sinks, 3),
    }
    query = normal(rng, (batch, case.tokens, case.heads, case.dim), case.dtype)
    _poison(query, cache, lengths, table, options)
    return query, cache, lengths, table, {name: x for name, x in options.items() if x is not None}


def _poison(query, cache, lengths, table, options):
    layer = options["layer"]
    unused = np.ones(cache.k.shape[:-1], bool)
    view = oracle.token_major(unused, cache, layer)
    described = oracle.sequences(
        cache,
        lengths,
        table,
        query.shape[1],
        layer,
        *map(options.get, ("query_lengths", "draft_mask", "local_window_size")),
    )
    for b, sequence in enumerate(described):
        seen = sequence.visible.any(0)
        view[sequence.pages[seen], sequence.slots[seen] % view.shape[1]] = False
        query[b, len(sequence.new_slots) :] = np.nan
    for pool in jax.tree.leaves((cache.k, cache.v)):
        pool[unused] = 127 if pool.dtype == INT8 else np.nan


def static_options(case, implementation):
    return {
        "logits_soft_cap": case.soft_cap,
        "num_splits": case.num_splits,
        "return_residual": True,
        "implementation": implementation,
        **functions_of(case, jnp),
    }


def assert_output(output, exact, plain, factor=2):
    """The accuracy rule for each sequence and head, with `plain` in the output's dtype, as plain code returns it.

    A block may be one row over two keys. Unrounded, `plain` is then now and again exact by luck, and no factor
    admits even itself in another order: see `test_plain_code_must_be_rounded_to_judge_one_row`.
    """
    assert_accurate(output, exact, plain.astype(output.dtype), rows=1, factor=factor)


def assert_attention(case, results, arguments, options):
    exact, plain, residual = oracle.attention(
        *arguments, logits_soft_cap=case.soft_cap, **functions_of(case, np), **options
    )
    assert results[0].dtype == case.dtype and results[1].dtype == F32
    assert_residual(results[1], residual)
    if case.dtype == F32:
        np.testing.assert_allclose(results[0], exact, atol=1e-5 * np.abs(exact).max())
    else:
        assert_output(results[0], exact, plain, factor=3 if case.soft_cap else 2)


def packing(function):
    """Like `function` on a padded batch, but calls it on a packed one. The padding becomes the rows of no sequence,
    before and after the others, and gets their results.
    """

    def run(*arguments, query_lengths, positions=None, **options):
        tokens = 3 if function.func is decode_step else 1
        batch, width = arguments[0].shape[:2]
        counts = query_lengths.clip(0, width)
        gap = (batch * width - counts.sum()) // 2
        order = jnp.roll(jnp.argsort(jnp.ravel(jnp.arange(width) >= counts[:, None]), stable=True), gap)
        pack = lambda x: x.reshape(-1, *x.shape[2:])[order]
        unpack = lambda x: x[jnp.argsort(order)].reshape(batch, width, *x.shape[1:])
        options["query_starts"] = gap + jnp.cumulative_sum(counts, include_initial=True)
        options |= {} if positions is None else {"positions": pack(positions)}
        results = function(*jax.tree.map(pack, arguments[:tokens]), *arguments[tokens:], **options)
        return (
            jax.tree.map(unpack, results) if tokens == 1 else (jax.tree.map(unpack, results[0]), results[1])
        )

    return run


def function_of(case, operation, implementation, **static):
    """From the positional arguments, and then a dict of the traced options."""
    function = functools.partial(operation, **static, **static_options(case, implementation))

    def run(*x):
        if case.joined and operation is decode_step:
            x = jnp.concatenate(jax.tree.leaves(x[:3]), axis=2), None, None, *x[3:]
        return (packing(function) if case.packed else function)(*x[:-1], **x[-1])

    return run


def check_attention(case, implementation, run=jax.jit):
    *arguments, options = inputs(case)
    results = run(function_of(case, decode_attention, implementation))(*arguments, options)
    assert_attention(case, results, arguments, options)


def rope_tables(positions, rotary_dims, dtype=F32):
    angles = np.arange(positions)[:, None] * 1e4 ** -np.linspace(0, 1, rotary_dims // 2)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def check_step(case, implementation, rope=None, rope_style="neox", with_positions=False, run=jax.jit):
    query, cache, lengths, table, options = inputs(case)
    rng = np.random.default_rng(case.seed + 1)
    key, value = (normal(rng, (*query.shape[:2], case.kv_heads, case.dim), case.dtype) for _ in "kv")
    new = [query, key, None if case.value_dim else value]
    rotation = {"rope": rope}
    if with_positions:
        rotation["positions"] = rng.integers(-3, len(rope[0]) + 3, query.shape[:2], np.int32)
    step = run(function_of(case, decode_step, implementation, rope_style=rope_style))
    results, after = jax.device_get(step(*new, cache, lengths, table, rotation | options))
    query, expected = oracle.rotate_and_append(
        *new, cache, lengths, table, rope_style=rope_style, **rotation, **options
    )
    jax.tree.map(assert_stored, (after.k, after.v), (expected.k, expected.v))
    assert_attention(case, results, (query, after, lengths, table), options)


def assert_stored(pool, expected):
    """Equal, except that the last bit of a float32 rotation or quotient may, rarely, tip a rounding."""
    assert pool.dtype == expected.dtype
    bits, expected_bits = (x.view(f"int{8 * x.itemsize}").astype(np.int64) for x in (pool, expected))
    if pool.dtype == F32:
        return np.testing.assert_allclose(pool, expected, atol=1e-5)
    differs = (bits != expected_bits) & ~(np.isnan(oracle.wide(pool)) & np.isnan(oracle.wide(expected)))
    assert np.abs(bits - expected_bits)[differs].max(initial=0) <= 1, f"differs at {np.argwhere(differs)[:5]}"
    assert differs.sum() <= 4 + pool.size // 10**4


def random_paged_case(seed, longest=4000):
    """One that only the paged kernel takes."""
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]
    batch, tokens, dtype = pick(1, 2, 5, 9), pick(1, 2, 5, 17, 70, 150), pick(BF16, BF16, F16)
    packed = pick(True, True, False)
    dim, value_dim = pick((576, 512), (576, 512), (320, 256), (48, 40), (512, None), *[(0, None)] * 9)
    dim = dim or pick(16, 48, 80, 112, 160, 192, 240, *[64, 128, 128, 128, 256] * packed)
    kv_heads, page_size = 1 if value_dim else pick(1, 2, 3), pick(None, 8, 16, 16, 40, 64, 256)
    group = pick(1, 2, 3, 4, 7, 8, 12, 16, *[128] * (tokens < 17))
    is_ragged = packed or pick(False, True)
    return Case(
        lengths=tuple(rng.integers(1, longest // batch, batch).tolist()),
        tokens=tokens,
        heads=kv_heads * group,
        kv_heads=kv_heads,
        dim=dim,
        value_dim=value_dim,
        packed=packed,
        page_size=page_size,
        capacity=page_size and pick(None, 100_000),
        layout=pick("NHD", "HND"),
        dtype=dtype,
        cache_dtype=dtype if dim == 512 else pick(dtype, dtype, FP8, INT8),
        layers=pick(None, 2),
        scaled=pick(False, True),
        query_lengths=tuple(pick(0, 1, tokens, int(rng.integers(tokens + 1))) for _ in range(batch))
        if is_ragged
        else None,
        mask=None if packed else pick(None, "tree", "random"),
        window=pick(None, None, 3, 150),
        soft_cap=pick(None, None, 5.0),
        sinks=pick(None, F32),
        scale=pick(None, None, 0.05),
        bad_pages=pick(False, False, True),
        num_splits=pick(None, None, None, 3),
        seed=seed,
    )


def random_function_case(seed):
    rng = np.random.default_rng([1, seed])
    score_mod, mask_mod = rng.choice([None, "alibi", "tables"]), rng.choice([None, *MASKS])
    case = random_paged_case(seed)
    dim = 128 if seed % 2 and not case.value_dim else case.dim
    return dataclasses.replace(
        case, dim=dim, score_mod=score_mod, mask_mod=mask_mod or (None if score_mod else "sinks")
    )
