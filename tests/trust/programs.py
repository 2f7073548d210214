"""Every operation's cases in one form: a function to compile once, and any number of checked draws for it."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster import AttentionConfig, KVCache, decode_attention, decode_step
from tests.ops.attention import cases as attention_cases
from tests.ops.attention import oracle as attention_oracle
from tests.ops.attention.functions import FunctionCase
from tests.ops.decode import cases as decode_cases
from tests.ops.decode import oracle as decode_oracle
from tests.ops.im2col import cases as im2col_cases
from tests.ops.loss import cases as loss_cases
from tests.ops.matmul import cases as matmul_cases
from tests.ops.matmul import mlp_cases
from tests.ops.moe import cases as moe_cases
from tests.ops.quantize import cases as quantized_cases
from tests.ops.ragged_dot import cases as ragged_cases
from tests.support.accuracy import assert_residual


@dataclasses.dataclass
class Attention:
    case: attention_cases.Case
    # The gradients of the scale and the sinks are so few numbers that they are judged over all draws together.
    pooled: dict = dataclasses.field(default_factory=dict, repr=False)

    def function(self, implementation):
        return attention_cases.function(self.case, implementation)

    def draw(self, seed):
        """New data, masks and segments, and new values for whatever is traced."""
        case, rng = self.case, np.random.default_rng([1, seed])
        T, S = case.T, case.S or case.T

        def lengths(limit):  # One long sequence, or the rule would allow no error at all.
            return (
                int(rng.integers(limit // 2, limit + 9)),
                *rng.integers(-2, limit + 9, case.B - 1).tolist(),
            )

        changes = {
            "query_lengths": case.query_lengths and lengths(T),
            "key_lengths": case.key_lengths and lengths(S),
        }
        if case.traced and case.window:
            changes["window"] = tuple(rng.integers(8, 300, 2).tolist())
        if np.ndim(case.offset):
            changes["offset"] = (0, *rng.integers(-T, S, case.B - 1).tolist())
        floats, arrays, _, cotangents = attention_cases.draw(dataclasses.replace(case, **changes), seed)
        return floats, arrays, cotangents

    def check(self, arguments, results):
        floats, arrays, (d_output, d_residual) = arguments
        given = (
            floats
            | arrays
            | attention_cases.draw(self.case)[2]
            | {"d_output": d_output, "d_residual": d_residual}
        )
        exact, plain = attention_oracle.exact_and_plain(jnp.dtype(self.case.dtype), **given)
        assert_residual(results.pop("residual"), exact["residual"])
        for name, ours in results.items():
            if name in ("scale", "sinks"):
                self.pooled.setdefault(name, []).append((ours, exact[name], plain[name]))
            else:
                attention_cases.assert_result(name, ours, exact[name], plain[name], self.case)

    def finish(self):
        for name, draws in self.pooled.items():
            stacked = map(np.stack, zip(*draws, strict=True))
            attention_cases.assert_result(name, *stacked, self.case)


@dataclasses.dataclass
class Matmul:
    case: matmul_cases.Case

    def function(self, implementation):
        return self.case.function(implementation)

    def draw(self, seed):
        rng = np.random.default_rng([2, seed])
        redraw = lambda x: rng.integers(-2, 3, x.shape, np.int8).astype(x.dtype) if x.ndim else x
        return (jax.tree.map(redraw, self._template),)

    @functools.cached_property
    def _template(self):
        return self.case.arguments()

    def check(self, arguments, results):
        matmul_cases.assert_same(results, self.case.expected(*arguments))


@dataclasses.dataclass
class RaggedDot:
    case: ragged_cases.Case

    def function(self, implementation):
        return self.case.function(implementation)

    def draw(self, seed):
        """New data, and after the first draw new sizes."""
        case = self.case
        sizes = ragged_cases.random_sizes(np.random.default_rng([6, seed]), case.m, len(case.sizes))
        return dataclasses.replace(case, sizes=sizes if seed else case.sizes).arguments(seed)

    def check(self, arguments, results):
        self.case.assert_right(arguments, results)


@dataclasses.dataclass
class Drawn:
    """A case that draws and judges its own arguments."""

    case: object

    def function(self, implementation):
        return self.case.function(implementation)

    def draw(self, seed):
        return self.case.arguments(seed)

    def check(self, arguments, results):
        self.case.assert_right(arguments, results)


@dataclasses.dataclass
class Decode:
    case: decode_cases.Case
    step: bool = False

    def function(self, implementation):
        if not self.step:
            return decode_cases.function_of(self.case, decode_attention, implementation)
        step = decode_cases.function_of(self.case, decode_step, implementation, rope=self._rope)
        return lambda query, *rest: step(query, *self._new_tokens(query), *rest)

    def _new_tokens(self, query):
        heads = self.case.kv_heads
        return query[:, :, :heads], None if self.case.value_dim else -query[:, :, -heads:]

    @functools.cached_property
    def _rope(self):
        return decode_cases.rope_tables(1000, (self.case.dim - (self.case.value_dim or 0)) // 2)

    def draw(self, seed):
        """New data, lengths, pages, windows and trees, in a pool of one size."""
        case, rng = self.case, np.random.default_rng([3, seed])
        batch, longest = len(case.lengths), max(case.lengths)
        lengths = [int(rng.integers(0, length + 1)) if seed else length for length in case.lengths]
        case = dataclasses.replace(
            case,
            seed=seed,
            lengths=tuple(rng.permutation(lengths).tolist()),
            capacity=case.capacity or longest,
            query_lengths=case.query_lengths and tuple(rng.integers(0, case.tokens + 1, batch).tolist()),
            window=case.window and int(rng.integers(1, 2 * case.window)),
        )
        query, cache, lengths, table, options = decode_cases.inputs(case)
        if table is not None:
            pages, wanted = cache.k.shape[-4], sum(-(-n // case.page_size) for n in self.case.lengths) + 1
            widths = [(0, wanted - pages if axis == -4 else 0) for axis in range(-cache.k.ndim, 0)]
            k, v = jax.tree.map(lambda pool: np.pad(pool, widths, "edge"), (cache.k, cache.v))
            cache = dataclasses.replace(cache, k=k, v=v)  # The last page is garbage.
            table = np.where(table == pages, wanted, table).astype(np.int32)
        return query, cache, lengths, table, options

    def check(self, arguments, results):
        query, cache, lengths, table, options = arguments
        if self.step:
            query, expected = decode_oracle.rotate_and_append(
                query,
                *self._new_tokens(query),
                cache,
                lengths,
                table,
                rope=self._rope,
                rope_style="neox",
                **options,
            )
            results, cache = results
            jax.tree.map(decode_cases.assert_stored, (cache.k, cache.v), (expected.k, expected.v))
        decode_cases.assert_attention(self.case, results, (query, cache, lengths, table), options)


@dataclasses.dataclass
class Write:
    """`KVCache.append` into a float8 pool, of small integers and with some slots out of range."""

    batch: int
    tokens: int

    def function(self, implementation):
        return KVCache.append

    def draw(self, seed):
        rng, pages = np.random.default_rng([5, seed]), -(-self.tokens // 16)
        pool = np.full((self.batch * pages, 16, 3, 128), -16, jnp.float8_e4m3fn)
        key, value = rng.integers(-8, 9, (2, self.batch, self.tokens, 3, 128)).astype(jnp.bfloat16)
        slots = np.stack([rng.permutation(self.tokens + 40)[: self.tokens] - 20 for _ in range(self.batch)])
        table = rng.permutation(len(pool)).reshape(self.batch, pages)
        return KVCache(pool, pool), key, value, np.int32(slots), np.int32(table)

    def check(self, arguments, results):
        cache, key, value, slots, table = arguments
        sequence, token = np.nonzero((slots >= 0) & (slots < 16 * table.shape[1]))
        page, slot = np.divmod(slots[sequence, token], 16)
        for pool, new, written in ((cache.k, key, results.k), (cache.v, value, results.v)):
            expected = np.float32(pool)
            expected[table[sequence, page], slot] = new[sequence, token]
            np.testing.assert_array_equal(np.float32(written), expected)


@dataclasses.dataclass
class Together:
    programs: list

    def function(self, implementation):
        functions = [program.function(implementation) for program in self.programs]
        return lambda *arguments: [function(*x) for function, x in zip(functions, arguments, strict=True)]

    def draw(self, seed):
        return [program.draw(seed) for program in self.programs]

    def check(self, arguments, results):
        for program, *both in zip(self.programs, arguments, results, strict=True):
            program.check(*both)


@dataclasses.dataclass
class Im2col:
    case: im2col_cases.Case

    def function(self, implementation):
        return functools.partial(self.case.ours, implementation=implementation)

    def draw(self, seed):
        return (np.random.default_rng([4, seed]).integers(1, 256, self.case.shape).astype(self.case.dtype),)

    def check(self, arguments, results):
        expected = im2col_cases.on_cpu(self.case.by_convolution, *arguments)
        np.testing.assert_array_equal(np.float32(results), expected, strict=True)


def decode_variants(**dtypes):
    """The compiled attention kernels of one cache dtype: every head dimension, with warps of 8 and of 16 rows."""
    shapes = itertools.product((64, 96, 128, 256), (1, 4))
    return Together(
        [Decode(decode_cases.Case(lengths=(150, 9), dim=d, tokens=t, **dtypes)) for d, t in shapes]
    )


def every_kernel():
    """Small programs that between them launch every kernel, in each of its ways of synchronising."""
    attention = functools.partial(attention_cases.Case, B=2, T=300, N=2, K=1)
    product, tiles, decode = matmul_cases.Case, matmul_cases.config, decode_cases.Case
    grouped, sizes = ragged_cases.Case, (700, 0, 1, 63, 129, 0, 1023, 1000)
    mixed = functools.partial(
        decode,
        lengths=(3000, *range(150, 400, 3)),
        tokens=150,
        query_lengths=(1, 150, 77, *[1] * 82),
        packed=True,
    )
    latent = functools.partial(
        decode, lengths=(2000, *range(1, 140)), heads=16, kv_heads=1, dim=576, value_dim=512
    )
    float8, quantized = (jnp.float8_e4m3fn,) * 2, quantized_cases.Case
    return {
        "attention": Attention(attention(causal=True, key_lengths=(300, 77), sinks=True)),
        "attention-h64": Attention(attention(B=9, N=8, K=4, H=64, deterministic=True)),
        "attention-h256": Attention(attention(H=256, causal=True)),
        "attention-masks": Attention(attention(mask="TS", bias="NTS", segments="packed", deterministic=True)),
        "attention-window": Attention(attention(T=700, causal=True, window=(130, 0))),
        "attention-short": Attention(attention(T=20, H=32, scale=0.1, traced=True)),
        "attention-large-logits": Attention(attention(T=130, H=24, spread=300)),
        "attention-split": Attention(attention(B=1, T=70, S=3000, deterministic=True)),
        "attention-parts": Attention(attention(B=1, T=70, S=13_000, N=1, sinks=True)),
        "attention-multicast": Attention(attention(causal=True, config=AttentionConfig(multicast=True))),
        "attention-functions": Drawn(FunctionCase(attention(T=1000), "alibi", "documents", (64, 192), 0.1)),
        "matmul-multicast": Matmul(
            product(1500, 1504, 200, config=tiles(64, 128, cluster_n=2), extras="bias residual")
        ),
        "matmul-transposed": Matmul(
            product(300, 264, 520, "tt", tiles(128, 128, cluster_m=2), out=jnp.float32)
        ),
        "matmul-cluster-split": Matmul(product(40, 264, 2056, config=tiles(40, 64, cluster_k=3))),
        "matmul-global-split": Matmul(
            product(40, 264, 2056, config=tiles(40, 128, split_k=4), extras="gated relu")
        ),
        "matmul-float8": Matmul(product(300, 264, 528, "nt", None, float8, extras="rows columns")),
        "gated-mlp": Drawn(mlp_cases.Case((3000,), 648, 2056)),
        "ragged-dot": RaggedDot(grouped(3000, 1544, 1088, sizes, bias=jnp.bfloat16)),
        "ragged-dot-multicast": RaggedDot(
            grouped(
                2999, 520, 200, sizes, True, out=jnp.float32, part=(1, 6), config=tiles(48, 128, cluster_n=2)
            )
        ),
        "moe-mlp": Drawn(moe_cases.Case(tokens=(700,), D=584, F=136, biases=True, first=2)),
        "loss": Drawn(loss_cases.Case(tokens=(2, 300), V=9001, D=520, bias="far")),
        "loss-logits": Drawn(
            loss_cases.Case(tokens=(700,), V=4999, transposed=True, smoothing=0.1, reduction="none")
        ),
        "quantized-widened": Drawn(quantized(quantized_cases.GPTQ, 300, 1600, 1216, gradients=True)),
        "quantized-experts": Drawn(
            quantized(quantized_cases.MXFP4, 40, 1600, 2880, "ragged", transposed=True)
        ),
        "quantized-thin": Drawn(quantized(quantized_cases.GROUPS, 16, 4160, 2304, transposed=True)),
        "quantized-upright": Drawn(
            quantized(
                quantized_cases.SQUARES,
                700,
                4160,
                1216,
                rows=quantized_cases.ROW_BLOCKS,
                config=tiles(192, 128),
            )
        ),
        "quantized-recipe": Drawn(quantized_cases.RecipeCase("float8_blocks", (700,), 1416, 1100)),
        "decode-short": Decode(decode(lengths=(700, 1, 70))),
        "decode-by-length": Decode(decode(lengths=(3000, 1, 70), capacity=20_000, tokens=4, mask="tree")),
        "decode-step": Decode(decode(capacity=20_000, cache_dtype=jnp.float8_e4m3fn, window=200), step=True),
        "decode-write": Write(batch=3, tokens=70),
        "decode-many": Decode(decode(lengths=tuple(range(1, 300)), kv_heads=1, capacity=2000)),
        "decode-bfloat16": decode_variants(),
        "decode-float16": decode_variants(dtype=jnp.float16),
        "decode-float8": decode_variants(cache_dtype=jnp.float8_e4m3fn),
        "decode-int8": decode_variants(cache_dtype=jnp.int8),
        "paged-mixed": Decode(mixed(), step=True),
        "paged-float8": Decode(mixed(cache_dtype=jnp.float8_e4m3fn, window=200, bad_pages=True)),
        "paged-drafts": Decode(decode(tokens=9, mask="tree", dim=80, heads=6)),
        "paged-latent": Decode(latent(), step=True),
        "paged-latent-int8": Decode(latent(cache_dtype=jnp.int8)),
        "paged-functions": Decode(mixed(score_mod="tables", mask_mod="documents")),
        "paged-h512": Decode(decode(dim=512, tokens=20)),
        "im2col": Im2col(im2col_cases.Case((2, 19, 23, 64), (3, 3), padding="SAME")),
    }
