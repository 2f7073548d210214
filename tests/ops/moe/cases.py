"""`moe_mlp` and its gradients under the accuracy rule, beside a loop over the experts that needs no ordering."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster import moe_mlp
from tests.ops.matmul.activations import clamped_swiglu
from tests.ops.matmul.cases import BF16, F16, F32
from tests.support.accuracy import assert_accurate

_NAMED = {"silu": jax.nn.silu, "gelu": jax.nn.gelu, "relu": jax.nn.relu}


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: tuple[int, ...] = (50,)
    D: int = 72
    F: int = 40
    E: int = 4
    k: int = 2
    dtype: object = BF16
    out: object = None
    activation: str = "silu"  # Or "combine".
    biases: bool = False
    transposed: bool = False
    first: int | None = None  # If set, the router also names experts on either side of ours.
    routing: str = "random"  # Or "collapsed".
    loss_scale: float = 1.0
    router_scale: float = 1.0

    def __str__(self):
        changed = {name: value for name, value in vars(self).items() if value != getattr(Case, name)}
        return ",".join(f"{name}={getattr(x, '__name__', x)}" for name, x in changed.items()) or "plain"

    def arguments(self, seed=0):
        rng, (D, F, E) = np.random.default_rng(seed), (self.D, self.F, self.E)
        normal = lambda *shape, scale=1: (scale * rng.normal(size=shape)).astype(self.dtype)
        x = {
            "x": normal(*self.tokens, D),
            "w_gate": normal(E, D, F, scale=D**-0.5),
            "w_up": normal(E, D, F, scale=D**-0.5),
            "w_down": normal(E, F, D, scale=F**-0.5),
            "weights": np.float32(self.router_scale * rng.uniform(0.1, 1, (*self.tokens, self.k))),
        }
        if self.transposed:
            x |= {name: x[name].mT for name in ("w_gate", "w_up", "w_down")}
        if self.biases:
            x |= {"bias_gate": normal(E, F), "bias_up": np.float32(normal(E, F)), "bias_down": normal(E, D)}
        experts = rng.integers(0, E, x["weights"].shape, np.int32)
        if self.routing == "collapsed":
            experts[...] = E - 1
        if self.first is not None:
            experts = self.first + rng.integers(-2, E + 2, experts.shape, np.int32)
            experts.flat[:2] = -(2**31), 2**31 - 1
            x["weights"][~self._is_here(experts)] = np.nan
        d_out = normal(*self.tokens, D).astype(self.out or self.dtype) * self.loss_scale
        return x, experts, np.int32(self.first or 0), d_out.astype(self.out or self.dtype)

    def _is_here(self, experts):
        return (experts >= (self.first or 0)) & (experts < (self.first or 0) + self.E)

    def layer(self, implementation="kernel"):
        options = (
            {"combine": clamped_swiglu} if self.activation == "combine" else {"activation": self.activation}
        )
        options |= {"transpose_w": self.transposed, "out_dtype": self.out, "implementation": implementation}
        return lambda x, experts, first: moe_mlp(**x, experts=experts, first_expert=first, **options)

    def function(self, implementation="kernel"):
        return _with_gradients(self.layer(implementation))

    def _by_expert(self, x, experts, first, rounded):
        """Every expert runs on every token. `rounded` marks what plain code would keep in 16 bits."""
        combine = lambda gate, up: _NAMED[self.activation](gate) * up
        combine = clamped_swiglu if self.activation == "combine" else combine

        def linear(inputs, name, expert):
            w, bias = x[f"w_{name}"][expert], x[f"bias_{name}"][expert] if self.biases else 0
            return rounded(inputs @ (w.T if self.transposed else w) + bias)

        def add_expert(out, expert):
            tokens = rounded(x["x"])
            hidden = rounded(combine(linear(tokens, "gate", expert), linear(tokens, "up", expert)))
            shares = jnp.where(experts == first + expert, x["weights"], 0).sum(-1, keepdims=True)
            return out + shares * linear(hidden, "down", expert), None

        return jax.lax.scan(add_expert, jnp.zeros_like(x["x"]), jnp.arange(self.E, dtype=jnp.int32))[0]

    def assert_right(self, arguments, results):
        x, experts, first, d_out = arguments
        # Both ways, with no limit to the range: what plain code loses to that is no excuse.
        bits = {"exponent_bits": 11, "mantissa_bits": jnp.finfo(self.dtype).nmant}
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            wide = jax.tree.map(np.float64, x), experts, first, np.float64(d_out)
            exact, plain = (
                jax.device_get(jax.jit(_with_gradients(lambda *x: self._by_expert(*x, rounded)))(*wide))
                for rounded in (lambda y: y, lambda y: jax.lax.reduce_precision(y, **bits))
            )
        for name, like in ({"out": d_out} | x).items():
            ours = np.asarray(results[name])
            assert ours.dtype == like.dtype, name
            # A token is a row.
            shape = (-1, like.shape[-1]) if name in ("out", "x", "weights") else like.shape
            arrays = ours, exact[name], plain[name].astype(like.dtype)
            assert_accurate(*(y.reshape(shape) for y in arrays), what=name)

    def check(self, run=jax.jit, implementation="kernel"):
        arguments = self.arguments()
        self.assert_right(arguments, run(self.function(implementation))(*arguments))


def _with_gradients(layer):
    def run(x, experts, first, d_out):
        out, pull_back = jax.vjp(lambda x: layer(x, experts, first), x)
        return {"out": out} | pull_back(d_out)[0]

    return run


def random_case(seed, largest=600):
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]
    size = lambda: int(rng.integers(32, largest)) // (unit := pick(1, 8, 8, 32)) * unit
    return Case(
        tokens=pick((size(),), (2, size())),
        D=size(),
        F=size(),
        E=pick(1, 4, 9),
        k=pick(1, 2, 4),
        dtype=pick(BF16, BF16, F16),
        out=pick(None, None, F32),
        activation=pick("silu", "silu", "gelu", "combine"),
        biases=pick(False, True),
        transposed=pick(False, True),
        first=pick(None, None, 5),
    )


CASES = [
    Case(),
    Case(tokens=(2, 3, 9), transposed=True, biases=True, activation="combine", first=6),
    Case(routing="collapsed"),
    Case(out=F32, biases=True, activation="gelu", k=1),
    Case(dtype=F16, biases=True, loss_scale=2.0**12, router_scale=2.0**-13),
    Case(dtype=F16, out=F32, loss_scale=2.0**-22, router_scale=2.0**12),
    Case(dtype=F16, out=F32, loss_scale=2.0**20, router_scale=2.0**-14),
]
