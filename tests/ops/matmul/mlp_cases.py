"""`gated_mlp` with all its gradients, under the accuracy rule."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_cluster import gated_mlp
from tests.support.accuracy import assert_accurate


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: tuple = (2, 150)
    D: int = 136
    F: int = 200
    outputs: int | None = None
    activation: str = "silu"
    residual: bool = True
    transposed: bool = False
    spread: float = 1
    dtype: type = jnp.bfloat16
    frozen: tuple = ()

    def arguments(self, seed=0):
        rng, D, F, outputs = np.random.default_rng([8, seed]), self.D, self.F, self.outputs or self.D
        normal = lambda *shape, scale=1: (scale * rng.standard_normal(shape, np.float32)).astype(self.dtype)
        weight = lambda *shape: normal(*shape[:: -1 if self.transposed else 1], scale=shape[0] ** -0.5)
        arrays = {"x": normal(*self.tokens, D, scale=self.spread), "w_down": weight(F, outputs)}
        arrays |= {"w_gate": weight(D, F), "w_up": weight(D, F)}
        arrays |= {"residual": normal(*self.tokens, outputs)} if self.residual else {}
        frozen = {name: arrays.pop(name) for name in self.frozen}
        return arrays, frozen, normal(*self.tokens, outputs)

    def function(self, implementation="kernel"):
        options = {
            "activation": self.activation,
            "transpose_w": self.transposed,
            "implementation": implementation,
        }
        return _with_gradients(functools.partial(gated_mlp, **options))

    def by_definition(self, x, w_gate, w_up, w_down, residual=0):
        gate, up, down = (w.T if self.transposed else w for w in (w_gate, w_up, w_down))
        return (getattr(jax.nn, self.activation)(x @ gate) * (x @ up)) @ down + residual

    def assert_right(self, arguments, results):
        definition = jax.jit(_with_gradients(self.by_definition))
        with jax.default_device(jax.devices("cpu")[0]):
            plain = jax.device_get(definition(*arguments))
            with jax.enable_x64():
                exact = jax.device_get(definition(*jax.tree.map(np.float64, arguments)))
        assert results.keys() == exact.keys()
        for name, ours in results.items():
            assert_accurate(np.asarray(ours), exact[name], plain[name], what=name)

    def check(self, run=jax.jit, implementation="kernel"):
        arguments = self.arguments()
        self.assert_right(arguments, run(self.function(implementation))(*arguments))


def _with_gradients(function):
    def run(arrays, frozen, cotangent):
        out, pull_back = jax.vjp(lambda arrays: function(**arrays, **frozen), arrays)
        return {"out": out} | pull_back(cotangent)[0]

    return run


def random_case(seed):
    rng = np.random.default_rng([9, seed])
    pick = lambda *choices: choices[rng.integers(len(choices))]
    rows, D, F, outputs = (
        int(np.ceil(2 ** rng.uniform(6, 11) / unit) * unit) for unit in rng.choice([1, 8, 64], 4)
    )
    return Case(
        pick((rows,), (2, rows), (40,)),
        D,
        F,
        pick(None, outputs),
        pick("silu", "gelu"),
        pick(True, False),
        pick(True, False),
    )
