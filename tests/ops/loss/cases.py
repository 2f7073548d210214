"""`linear_cross_entropy` and its gradients under the accuracy rule, beside optax on whole logits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_cluster import linear_cross_entropy
from tests.ops.matmul.cases import BF16, F16
from tests.support.accuracy import assert_accurate


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: tuple[int, ...] = (70,)
    V: int = 328
    D: int = 40
    dtype: object = BF16
    transposed: bool = False
    bias: str | None = None  # "normal", "low", "far" or "masks"
    weights: bool = False
    smoothing: float = 0.0
    z_loss: float = 0.0
    cap: float | None = None
    reduction: str = "mean"
    residual: bool = False
    spread: float = 2.0  # Of the logits.
    ignored: float = 0.2  # The share of the tokens.
    cotangent: float = 3.0
    gradients: bool = True

    def __str__(self):
        changed = {name: value for name, value in vars(self).items() if value != getattr(Case, name)}
        return ",".join(f"{name}={getattr(x, '__name__', x)}" for name, x in changed.items()) or "plain"

    def arguments(self, seed=0):
        """Ignored tokens hold NaN wherever they can. Half of the labels are the likeliest words."""
        rng, V, D, shape = np.random.default_rng(seed), self.V, self.D, self.tokens
        x = {
            "x": rng.normal(size=(*shape, D)).astype(self.dtype),
            "w": (self.spread * D**-0.5 * rng.normal(size=(D, V))).astype(self.dtype),
        }
        likeliest = (np.float32(x["x"]) @ np.float32(x["w"][:, :999])).argmax(-1)
        labels = np.where(rng.random(shape) < 0.5, likeliest, rng.integers(0, V, shape)).astype(np.int32)
        labels.flat[:2] = 0, V - 1
        if self.bias:
            bias, column = rng.normal(size=V), np.arange(V)
            hidden = (column < 0.9 * V) & ~np.isin(column, labels[labels > 0])
            change = {"low": -200, "far": 150 * (column > 0.9 * V), "masks": np.where(hidden, -np.inf, 0)}
            x["bias"] = np.float32(bias + change.get(self.bias, 0))
            labels.flat[0] = V - 1 if self.bias == "masks" else 0
            labels[(labels == 0) & (self.bias == "masks")] = -1
        labels = np.where(rng.random(shape) < self.ignored, rng.choice([-1, -100, -(2**31)], shape), labels)
        if self.weights:
            x["weights"] = np.float32(np.where(labels < 0, np.nan, rng.uniform(0, 2, shape)))
        x["x"][labels < 0] = np.nan
        x["w"] = x["w"].T if self.transposed else x["w"]
        random = lambda: np.float32(self.cotangent * rng.normal(size=shape))
        d_loss = random() if self.reduction == "none" else np.float32(self.cotangent)
        return x, np.int32(labels), (d_loss, random() / 64) if self.residual else d_loss

    def loss(self, implementation="kernel"):
        options = {
            "transpose_w": self.transposed,
            "label_smoothing": self.smoothing,
            "z_loss": self.z_loss,
            "logits_soft_cap": self.cap,
            "reduction": self.reduction,
            "return_residual": self.residual,
        }
        return lambda x, labels: linear_cross_entropy(
            **x, labels=labels, **options, implementation=implementation
        )

    def function(self, implementation="kernel"):
        return self._with_gradients(self.loss(implementation))

    def _with_gradients(self, loss):
        def run(x, labels, cotangent):
            if not self.gradients:
                return {"out": loss(x, labels)}
            out, pull_back = jax.vjp(lambda x: loss(x, labels), x)
            return {"out": out} | pull_back(cotangent)[0]

        return run

    def _by_optax(self, x, labels, rounded):
        counts = labels >= 0
        logits = jnp.where(counts[..., None], x["x"], 0) @ (x["w"].T if self.transposed else x["w"])
        logits = rounded(logits) + x.get("bias", 0)
        # Only the cotangent is rounded after the bias. Rounding logits near -200 would excuse any error.
        finite = jnp.where(jnp.isfinite(logits), logits, 0)
        logits = jax.lax.stop_gradient(logits) + rounded(finite - jax.lax.stop_gradient(finite))
        logits = logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)
        if self.smoothing:
            targets = optax.smooth_labels(jax.nn.one_hot(labels, self.V), self.smoothing)
            losses = optax.softmax_cross_entropy(logits, targets)
        else:
            losses = optax.softmax_cross_entropy_with_integer_labels(
                logits, jnp.where(counts, labels, self.V - 1)
            )
        lse, weights = jax.nn.logsumexp(logits, -1), jnp.where(counts, x.get("weights", 1.0), 0)
        losses = weights * (losses + self.z_loss * lse**2)
        mean = losses.sum() / jnp.where(counts.any(), weights.sum(), 1)
        out = {"none": losses, "sum": losses.sum(), "mean": mean}[self.reduction]
        return (out, jnp.where(counts, lse, 0)) if self.residual else out

    def assert_right(self, arguments, results):
        x, labels, cotangent = arguments
        # Both ways, with no limit to the range: what plain code loses to that is no excuse.
        bits = {"exponent_bits": 11, "mantissa_bits": jnp.finfo(self.dtype).nmant}
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            wide = jax.tree.map(np.float64, x), labels, jax.tree.map(np.float64, cotangent)
            exact, plain = (
                jax.device_get(jax.jit(self._with_gradients(lambda *x: self._by_optax(*x, rounded)))(*wide))
                for rounded in (lambda y: y, lambda y: jax.lax.reduce_precision(y, **bits))
            )
        # Losses are held to float32's accuracy, which is far stricter than the rule.
        largest_logit = 5 * self.spread + 200 * (self.bias in ("low", "far"))
        for ours, right in zip(*map(jax.tree.leaves, (results["out"], exact["out"])), strict=True):
            assert (ours.dtype, ours.shape) == (np.float32, right.shape)
            terms = 1 if self.reduction == "mean" else 2 * labels.size / ours.size
            np.testing.assert_allclose(ours, right, rtol=2**-18, atol=2**-19 * largest_logit * terms)
        for name, like in x.items() if self.gradients else ():
            arrays = np.asarray(results[name]), exact[name], plain[name].astype(like.dtype)
            assert arrays[0].dtype == like.dtype, name
            shape = {"x": (-1, self.D), "weights": (-1,)}.get(name, like.shape)
            assert_accurate(*(y.reshape(shape) for y in arrays), what=name)

    def check(self, run=jax.jit, implementation="kernel"):
        arguments = self.arguments()
        self.assert_right(arguments, run(self.function(implementation))(*arguments))


def random_case(seed, largest=900):
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]
    size = lambda most: max(int(rng.integers(32, most)) // (unit := pick(1, 8, 8, 64)), 1) * unit
    return Case(
        tokens=pick((size(largest),), (2, size(largest))),
        V=size(8 * largest),
        D=size(largest),
        dtype=pick(BF16, BF16, F16),
        transposed=pick(False, True),
        bias=pick(None, None, "normal", "far"),
        weights=pick(False, True),
        smoothing=pick(0.0, 0.0, 0.1),
        z_loss=pick(0.0, 1e-3),
        cap=pick(None, None, 30.0, 2.0),
        reduction=pick("mean", "sum", "none"),
        residual=pick(False, False, True),
        spread=pick(0.02, 2.0, 8.0),
    )


CASES = {
    "plain": Case(),
    "a vocabulary that fits no tile": Case(tokens=(9,), V=50257, D=16, bias="low", ignored=0),
    "the same as an embedding": Case(
        tokens=(9,), V=50257, D=12, bias="low", transposed=True, reduction="none"
    ),
    "nothing to count": Case(ignored=1, weights=True),
    "every option": Case(
        tokens=(2, 3, 11), bias="normal", weights=True, z_loss=0.01, cap=3.0, smoothing=0.1, residual=True
    ),
    "a cap and a z-loss": Case(weights=True, z_loss=0.01, cap=3.0, reduction="sum", transposed=True),
    "a cap that changes little": Case(cap=1e6, gradients=False),
    "the first columns are far from the maximum": Case(V=400, bias="far"),
    "the first columns are masked": Case(tokens=(5,), V=400, bias="masks", reduction="none", residual=True),
    "huge logits": Case(spread=3e4),
    "a loss scale": Case(tokens=(16384,), V=72, D=16, dtype=F16, cotangent=2.0**16, spread=0.02),
    "tiny cotangents of float16": Case(dtype=F16, reduction="none", cotangent=2.0**-12),
}
