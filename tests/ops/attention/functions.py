"""Calls with a `score_mod`, a `mask_mod`, a `block_mask` or dropout, under the accuracy rule."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster import dot_product_attention
from jax_cluster._runtime import dispatch
from tests.ops.attention import cases, oracle
from tests.ops.attention.cases import Case
from tests.support.accuracy import assert_accurate, assert_residual

# Each takes the captured arrays first.
SCORES = {
    "alibi": lambda x, score, b, n, q, k: score - jnp.abs(q - k) * x["slopes"][n],
    "log": lambda x, score, b, n, q, k: score + jnp.log(q - k + 1.0),  # NaN where a causal mask hides it.
    "gates": lambda x, score, b, n, q, k: score * jax.nn.sigmoid(x["of_keys"][b, k] + x["of_queries"][n, q]),
    "hiding": lambda x, score, b, n, q, k: jnp.where((q + k) % 3 == 1, -jnp.inf, jax.nn.relu(score)),
    "tanh": lambda x, score, b, n, q, k: 3 * jnp.tanh(score / 3),
    "buckets": lambda x, score, b, n, q, k: score + x["table"][n, jnp.clip((q - k) // 16 + 4, 0, 7)],
}
MASKS = {
    "causal": lambda x, b, n, q, k: k <= q,
    "never": lambda x, b, n, q, k: False,
    "prefix": lambda x, b, n, q, k: (k <= q) | (k < x["prefix"][b]),
    "sinks": lambda x, b, n, q, k: (k <= q) & ((k < 20) | (q - k < 40 + 60 * n)),
    "neighbours": lambda x, b, n, q, k: (jnp.abs(q // 24 - k // 24) <= 2) & (jnp.abs(q % 24 - k % 24) <= 5),
    "documents": lambda x, b, n, q, k: x["ids"][b, q] == x["ids"][b, k],
    "flags": lambda x, b, n, q, k: jnp.where(x["flags"][k], q > 50, (q ^ k) & 64 == 0),
}
TRAINED = {"alibi": ["slopes"], "gates": ["of_keys", "of_queries"], "buckets": ["table"]}


@dataclasses.dataclass(frozen=True)
class FunctionCase:
    case: Case
    score: str | None = None
    mask: str | None = None
    block_size: tuple[int, int] | None = None
    dropout: float = 0

    @property
    def shape(self):
        return self.case.B, self.case.N, self.case.T, self.case.S or self.case.T

    def arguments(self, seed=0):
        floats, arrays, _, cotangents = cases.draw(self.case, seed)
        rng, (B, N, T, S) = np.random.default_rng([5, seed]), self.shape
        length = max(T + max(np.max(self.case.offset or 0), 0), S)
        normal = lambda *shape: np.float32(rng.normal(size=shape))
        trained = {
            "slopes": np.float32(rng.uniform(0.01, 0.1, N)),
            "of_keys": normal(B, S),
            "of_queries": normal(N, length),
            "table": normal(N, 8),
        }
        frozen = {
            "prefix": rng.integers(0, S, B, np.int32),
            "ids": np.sort(rng.integers(0, 4, (B, length), np.int32)),
            "flags": rng.random(S) < 0.1,
            "key": np.uint32([7, seed]),
        }
        if self.block_size:
            frozen["blocks"] = rng.random((1, N, *(-(-np.array([T, S]) // self.block_size)))) < 0.5
        return (
            floats | {"captured": {x: trained[x] for x in TRAINED.get(self.score, ())}},
            (arrays, frozen),
            cotangents,
        )

    def function(self, implementation="kernel", operation=dot_product_attention):
        case = self.case
        static = cases.draw(case)[2] | {"deterministic_gradients": case.deterministic, "config": case.config}

        def attend(floats, arrays, frozen):
            floats = dict(floats)
            captured = floats.pop("captured") | frozen
            output, residual = operation(
                **floats | arrays | static,
                score_mod=self.score and functools.partial(SCORES[self.score], captured),
                mask_mod=self.mask and functools.partial(MASKS[self.mask], captured),
                block_mask=frozen.get("blocks"),
                block_size=self.block_size or 128,
                dropout_rate=self.dropout,
                dropout_key=frozen["key"],
                return_residual=True,
                implementation=implementation,
            )
            return (output, residual if case.d_residual else None), {"output": output, "residual": residual}

        def run(floats, others, cotangents):
            _, pull_back, results = jax.vjp(lambda floats: attend(floats, *others), floats, has_aux=True)
            with cases.backward_kernels_of(case):
                return results | pull_back(cotangents)[0]

        return run

    def references(self, floats, others, cotangents):
        (arrays, frozen), floats, (_, _, T, S) = others, dict(floats), self.shape
        trained = jax.tree.map(np.float64, floats.pop("captured"))
        b, n, q, k = np.indices(self.shape)
        indices = b, n, q + np.reshape(self.case.offset or 0, (-1, 1, 1, 1)), k
        options = floats | arrays | cases.draw(self.case)[2]
        visible = np.broadcast_to(options.get("mask", True), self.shape)
        if self.mask:
            visible = visible & np.asarray(MASKS[self.mask](frozen, *indices))
        if self.block_size:
            visible = visible & frozen["blocks"][0, n, q // self.block_size[0], k // self.block_size[1]]
        if self.dropout:
            options["dropout"] = dropout_factors(self.shape, self.dropout, frozen["key"], self.case.offset)
        modify = lambda score, trained=trained: SCORES[self.score](
            jax.tree.map(jnp.asarray, trained), score, *indices
        )
        if self.score:
            options["modified"] = lambda x: jax.device_get(
                jax.jvp(modify, (x,), (np.ones((*x.shape[:2], T, S)),))
            )
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]), np.errstate(invalid="ignore"):
            found = oracle.exact_and_plain(
                jnp.dtype(self.case.dtype),
                **options | {"mask": visible},
                d_output=cotangents[0],
                d_residual=cotangents[1],
            )
            for results in found if trained else ():
                capped, d_logits, _ = results["modified"]
                results |= jax.vjp(functools.partial(modify, capped), trained)[1](d_logits)[0]
        return found

    def assert_right(self, arguments, results):
        (exact, plain), results = self.references(*arguments), dict(jax.device_get(results))
        assert_residual(results.pop("residual"), exact["residual"])
        for name, ours in results.pop("captured").items():
            assert_accurate(ours, np.asarray(exact[name]), np.asarray(plain[name]), rows=None, what=name)
        for name, ours in results.items():
            cases.assert_result(name, ours, exact[name], plain[name], self.case)

    def check(self, run=jax.jit, implementation="kernel"):
        arguments = self.arguments()
        self.assert_right(arguments, run(self.function(implementation))(*arguments))


def dropout_factors(shape, rate, key, query_offset=None, implementation="xla", **options):
    """`[B, N, T, S]`, read off from equal weights on values that are the identity."""
    B, N, T, S = shape
    value = jnp.broadcast_to(jnp.eye(S)[:, None], (B, S, N, S))
    zeros = lambda length: jnp.zeros((B, length, N, 8))
    offset = None if query_offset is None else jnp.asarray(query_offset)
    options |= {
        "dropout_rate": rate,
        "dropout_key": key,
        "query_offset": offset,
        "implementation": implementation,
    }
    with dispatch.recorded_decisions():  # Keeps this call from a test's own record.
        return S * np.float64(dot_product_attention(zeros(T), zeros(S), value, **options)).swapaxes(1, 2)


def random_case(seed):
    rng = np.random.default_rng([6, seed])
    pick = lambda *choices: choices[rng.integers(len(choices))]
    score = pick(None, "alibi", "gates", "hiding")
    return FunctionCase(
        cases.random_case(seed),
        score,
        pick(None, *MASKS),
        pick(None, None, (128, 128), (64, 192)),
        pick(0, 0.1, 0.5),
    )
