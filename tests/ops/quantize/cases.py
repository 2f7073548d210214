"""Products of quantised factors, and the recipes, under the accuracy rule. The references share no code with ours."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster import MatmulConfig, Quantized, gated_matmul, matmul, moe_mlp, ragged_dot
from tests.ops.matmul.cases import BF16, E4M3, F16, F32
from tests.support.accuracy import assert_accurate

INT8, INT4, UINT4, E2M1, E8M0 = jnp.int8, jnp.int4, jnp.uint4, jnp.float4_e2m1fn, jnp.float8_e8m0fnu
_SPREAD = {INT8: 74, INT4: 4.6, UINT4: 6.5, E2M1: 2.9, E4M3: 100}  # Of the drawn codes.


class Format(NamedTuple):
    dtype: object
    depth: int | None  # A block's size along the contracted axis.
    outer: int | None = 1
    scale_dtype: object = F32
    zero_dtype: object = None

    def __repr__(self):
        return "/".join(str(getattr(x, "__name__", x)) for x in self)

    def draw(self, rng, shape, depth_is_last, size=1.0):
        """`shape` ends with the outer axis and the depth. Neighbouring blocks have very different scales."""
        order = 1 if depth_is_last else -1
        shape, block = (*shape[:-2], *shape[-2:][::order]), (self.outer, self.depth)[::order]
        counts = (*shape[:-2], *(-(-n // (size or n)) for n, size in zip(shape[-2:], block, strict=True)))
        scales = size / _SPREAD[self.dtype] * np.exp(rng.uniform(-1.5, 1, counts))
        zero_points = self.zero_dtype and self._codes(rng, counts).astype(F32).astype(self.zero_dtype)
        return Quantized(self._codes(rng, shape), scales.astype(self.scale_dtype), zero_points, block=block)

    def _codes(self, rng, shape):
        if self.dtype == E4M3:
            return (100 * rng.normal(size=shape)).clip(-448, 448).astype(E4M3)
        return rng.integers(0, 1 << jax.dtypes.itemsize_bits(self.dtype), shape, np.uint8).view(self.dtype)


def real_values(x):
    """In float64."""
    if not isinstance(x, Quantized):
        return np.asarray(x).astype(np.float64)
    block = (None,) * (x.ndim - len(x.block or ())) + (x.block or ())
    sizes = (size or n // count for size, n, count in zip(block, x.shape, x.scales.shape, strict=True))
    index = np.ix_(*(np.arange(n) // size for n, size in zip(x.shape, sizes, strict=True)))
    zero_points = 0 if x.zero_points is None else real_values(x.zero_points)[index]
    return (real_values(x.values) - zero_points) * real_values(x.scales)[index]


def _named(case):
    changed = {name: x for name, x in vars(case).items() if x != getattr(type(case), name, None)}
    tiles = lambda x: "x".join(map(str, dataclasses.astuple(x))) if isinstance(x, MatmulConfig) else x
    return ",".join(f"{name}={getattr(x, '__name__', tiles(x))}" for name, x in changed.items())


def _factor(name, ours):
    """See "The accuracy rule" in docs/contributing.md."""
    if name == "out" and ours.dtype == F32:
        return 4
    return 3 if name == "shares" and ours.size == 2 else 2


def _assert_right(run, arguments, results, dtype):
    """`run(rounded)` is the float64 function of the arguments."""
    bits = {"exponent_bits": 11, "mantissa_bits": jnp.finfo(dtype).nmant}
    is_float = lambda x: isinstance(x, Quantized) or jnp.issubdtype(x.dtype, jnp.floating)
    wide = jax.tree.map(
        lambda x: real_values(x) if is_float(x) else x, arguments, is_leaf=lambda x: isinstance(x, Quantized)
    )
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact, plain = (
            jax.device_get(jax.jit(run(rounded))(*wide))
            for rounded in (lambda y: y, lambda y: jax.lax.reduce_precision(y, **bits))
        )
    assert results.keys() == exact.keys()
    for name, ours in jax.device_get(results).items():
        assert_accurate(
            ours, exact[name], plain[name].astype(ours.dtype), factor=_factor(name, ours), what=name
        )


def _with_gradients(function):
    def run(trained, frozen, d_out):
        out, pull_back = jax.vjp(lambda trained: function(trained | frozen), trained)
        return {"out": out} | pull_back(d_out)[0]

    return run


@dataclasses.dataclass(frozen=True)
class Case:
    weights: Format
    m: int = 20
    n: int = 160
    k: int = 288
    operation: str = "matmul"  # Or "gated", "ragged" or "moe".
    transposed: bool = False
    rows: object = BF16  # A dtype, or a float8 `Format`.
    out: object = None
    batch: tuple[int, ...] = ()  # The weights', for "matmul" and "gated".
    bias: bool = False
    gradients: bool = False
    config: MatmulConfig | None = None

    __str__ = _named

    @property
    def dtype(self):
        return self.rows if self.rows in (BF16, F16) else BF16

    def arguments(self, seed=0):
        rng, m, n, k = np.random.default_rng(seed), self.m, self.n, self.k
        normal = lambda *shape, dtype=self.dtype: rng.normal(size=shape).astype(dtype)
        batch = (4,) if self.operation in ("ragged", "moe") else self.batch
        weights = lambda n, k: self.weights.draw(rng, (*batch, n, k), self.transposed, k**-0.5)
        is_quantized = isinstance(self.rows, Format)
        x = {"x": self.rows.draw(rng, (m, k), True) if is_quantized else normal(m, k, dtype=self.rows)}
        x["w"] = weights(n, k)
        if self.operation in ("gated", "moe"):
            x["up"] = weights(n, k)
        if self.bias:
            x["bias"] = normal(*batch[: self.operation in ("ragged", "moe")], n)
        if self.operation == "ragged":
            x["sizes"] = np.int32(rng.multinomial(m - m // 8, [0.3, 0, 0.6, 0.1]))
        if self.operation == "moe":
            x |= {"down": weights(k, n), "experts": rng.integers(0, 4, (m, 2), np.int32)}
            x["shares"] = np.float32(rng.uniform(0.1, 1, (m, 2)))
        names = ("x", "bias", "shares")[self.rows != self.dtype :] if self.gradients else ()
        trained = {name: x.pop(name) for name in names if name in x}
        return (
            trained,
            x,
            normal(*self.batch, m, k if self.operation == "moe" else n, dtype=self.out or self.dtype),
        )

    def product(self, implementation="kernel"):
        common, flag = {"implementation": implementation}, self.transposed
        tuned = common | {"config": self.config}

        def run(x):
            rows, w, bias = x["x"], x["w"], x.get("bias")
            if self.operation == "matmul":
                return matmul(rows, w, transpose_b=flag, bias=bias, out_dtype=self.out, **tuned)
            if self.operation == "ragged":
                return ragged_dot(rows, w, x["sizes"], None, self.out, transpose_rhs=flag, bias=bias, **tuned)
            gated = {"transpose_w": flag, "bias_up": bias, "out_dtype": self.out}
            if self.operation == "gated":
                return gated_matmul(rows, w, x["up"], **gated, **tuned)
            return moe_mlp(rows, w, x["up"], x["down"], x["experts"], x["shares"], **gated, **common)

        return run

    def function(self, implementation="kernel"):
        return _with_gradients(self.product(implementation))

    def _reference(self, x, rounded):
        times = lambda rows, name: rounded(rows) @ rounded(x[name].mT if self.transposed else x[name])
        bias = x["bias"][..., None, :] if self.bias else 0
        if self.operation in ("matmul", "ragged"):
            out = times(x["x"], "w") + bias
        else:
            out = jax.nn.silu(rounded(times(x["x"], "w"))) * rounded(times(x["x"], "up") + bias)
        if self.operation == "ragged":
            group = jnp.searchsorted(jnp.cumsum(x["sizes"]), jnp.arange(self.m), "right")
            out = out.sum(0, where=(group == jnp.arange(4)[:, None])[..., None])
        if self.operation == "moe":
            shares = x["shares"] * (x["experts"] == jnp.arange(4)[:, None, None])
            out = (rounded(times(out, "down")) * shares.sum(-1, keepdims=True)).sum(0)
        return jax.lax.stop_gradient(out) + rounded(out - jax.lax.stop_gradient(out))  # Rounds the cotangent.

    def assert_right(self, arguments, results):
        assert results["out"].dtype == (self.out or self.dtype)
        reference = lambda rounded: _with_gradients(lambda x: self._reference(x, rounded))
        _assert_right(reference, arguments, results, self.dtype)

    def check(self, run=jax.jit, implementation="kernel"):
        arguments = self.arguments()
        self.assert_right(arguments, run(self.function(implementation))(*arguments))


def in_float8(x, recipe, axis, is_weight=False):
    """A matrix's real values, once it is quantised for a product that contracts this axis."""
    block = [128 if is_weight and recipe == "float8_blocks" else 1] * 2
    block[axis] = 128 if recipe == "float8_blocks" else x.shape[axis]
    padded = jnp.pad(x, [(0, -n % size) for n, size in zip(x.shape, block, strict=True)])
    blocks = padded.reshape(-1, block[0], padded.shape[1] // block[1], block[1])
    scales = jnp.maximum(jnp.abs(blocks).max((1, 3), keepdims=True), 1e-300) / 448
    return ((blocks / scales).astype(E4M3).astype(x.dtype) * scales).reshape(padded.shape)[
        : len(x), : x.shape[1]
    ]


def recipe_product(recipe):
    @jax.custom_vjp
    def product(a, b):
        return in_float8(a, recipe, 1) @ in_float8(b, recipe, 0, True)

    def backward(saved, d):
        d_a = in_float8(d, recipe, 1) @ in_float8(saved[1], recipe, 1, True).T
        return d_a, in_float8(saved[0], recipe, 0).T @ in_float8(d, recipe, 0)

    product.defvjp(lambda *x: (product(*x), x), backward)
    return product


@dataclasses.dataclass(frozen=True)
class RecipeCase:
    recipe: str
    tokens: tuple[int, ...] = (140,)
    n: int = 136
    k: int = 200
    layout: str = "nn"
    gated: bool = False
    dtype: object = BF16
    extras: bool = False  # A bias, and without a gate a scale for each column, an activation and a residual.

    __str__ = _named

    def arguments(self, seed=0):
        """Rows, and columns, differ in size."""
        rng, n, k = np.random.default_rng(seed), self.n, self.k
        sizes = lambda *shape: np.exp(rng.uniform(-1, 1, shape))
        draw = lambda *shape: rng.normal(size=shape) * sizes(*shape[:-1], 1) * sizes(shape[-1])
        x = {"a": draw(*self.tokens, k).mT if self.layout[0] == "t" else draw(*self.tokens, k)}
        for name in ("b", "up")[: 1 + self.gated]:
            x[name] = (draw(n, k) if self.layout[1] == "t" else draw(k, n)) * k**-0.5
        if self.extras:
            x |= {"bias": draw(n)} | (
                {} if self.gated else {"scale_b": sizes(n), "residual": draw(*self.tokens, n)}
            )
        return jax.tree.map(lambda y: y.astype(self.dtype), (x, {}, draw(*self.tokens, n)))

    def product(self, implementation="kernel"):
        common, flags = (
            {"recipe": self.recipe, "implementation": implementation},
            [x == "t" for x in self.layout],
        )
        if self.gated:
            return lambda x: gated_matmul(
                x["a"], x["b"], x["up"], bias_up=x.get("bias"), transpose_w=flags[1], **common
            )
        activation = "gelu" if self.extras else None
        return lambda x: matmul(
            **x, transpose_a=flags[0], transpose_b=flags[1], activation=activation, **common
        )

    def function(self, implementation="kernel"):
        return _with_gradients(self.product(implementation))

    def _reference(self, x, product):
        a = (x["a"].mT if self.layout[0] == "t" else x["a"]).reshape(-1, self.k)
        times = lambda name: product(a, x[name].T if self.layout[1] == "t" else x[name]).reshape(
            *self.tokens, -1
        )
        if self.gated:
            return jax.nn.silu(times("b")) * (times("up") + x.get("bias", 0))
        return (
            jax.nn.gelu(times("b") * x["scale_b"] + x["bias"]) + x["residual"] if self.extras else times("b")
        )

    def references(self, arguments):
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            wide = jax.tree.map(real_values, arguments)
            return [
                jax.device_get(jax.jit(_with_gradients(lambda x: self._reference(x, product)))(*wide))
                for product in (jnp.matmul, recipe_product(self.recipe))
            ]

    def assert_right(self, arguments, results):
        """The rule would let a product in 16 bits pass. So the errors must also be mostly the recipe's own."""
        exact, plain = self.references(arguments)
        for name, ours in jax.device_get(results).items():
            assert ours.dtype == self.dtype, name
            assert_accurate(ours, exact[name], plain[name], what=name)
            if name in ("out", "a", "b", "up"):
                distance = lambda y: np.linalg.norm(real_values(ours) - y[name])
                assert distance(plain) < 0.6 * distance(exact), name

    def check(self, run=jax.jit, implementation="kernel"):
        arguments = self.arguments()
        self.assert_right(arguments, run(self.function(implementation))(*arguments))


GROUPS, GPTQ, MXFP4 = Format(INT4, 128), Format(UINT4, 64, 1, F16, UINT4), Format(E2M1, 32, 1, E8M0)
COLUMNS, ROW_BLOCKS, SQUARES = Format(INT8, None), Format(E4M3, 128), Format(E4M3, 128, 128)
WHOLE_ROWS = Format(E4M3, None)


def random_case(seed, largest=900):
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]
    size = lambda least=32: max(int(rng.integers(least, largest)) // (unit := pick(1, 8, 32, 64)), 1) * unit
    if seed % 4 == 3:
        gated, tokens = pick(False, True), pick((size(),), (2, size()))
        layout = ("n" if gated or tokens[1:] else pick("n", "t")) + pick("n", "t")
        recipe = pick("float8_rows", "float8_blocks")
        return RecipeCase(
            recipe, tokens, size(), size(), layout, gated, pick(BF16, BF16, F16), pick(False, True)
        )
    if seed % 4 == 2:
        rows, operation = pick(ROW_BLOCKS, SQUARES, WHOLE_ROWS, E4M3), pick("matmul", "gated", "ragged")
        weights = Format(E4M3, pick(128, 256, None), pick(1, 128, 40, None), pick(F32, BF16, E8M0))
    else:
        rows, operation = pick(BF16, BF16, F16), pick("matmul", "matmul", "gated", "ragged", "moe")
        dtype = pick(INT8, INT4, UINT4, E2M1, E4M3)
        zeros = (
            pick(dtype, dtype, F32) if dtype == UINT4 or (dtype in (INT8, INT4) and pick(0, 0, 1)) else None
        )
        block = pick(
            (128, 1), (32, 1), (16, 1), (192, 3), (48, 1), (None, 1), (1, None), (128, 128), (None, None)
        )
        weights = Format(dtype, *block, pick(F32, BF16, F16, E8M0), zeros)
    batch = pick((), (), (2,)) if operation in ("matmul", "gated") else ()
    m, transposed, out = pick(pick(1, 7, 16, 40), size()), pick(False, True), pick(None, None, F32)
    return Case(weights, m, size(), size(), operation, transposed, rows, out, batch, pick(False, True), True)
