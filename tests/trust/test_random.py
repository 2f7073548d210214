"""Over 2000 seeded cases over all operations, with poisoned outputs. The draws of one program share its compilation."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ops.attention import cases as attention_cases
from tests.ops.attention import functions as attention_functions
from tests.ops.decode import cases as decode_cases
from tests.ops.decode import test_attention as decode_tests
from tests.ops.im2col import cases as im2col_cases
from tests.ops.loss import cases as loss_cases
from tests.ops.matmul import cases as matmul_cases
from tests.ops.matmul import mlp_cases
from tests.ops.moe import cases as moe_cases
from tests.ops.quantize import cases as quantized_cases
from tests.ops.ragged_dot import cases as ragged_cases
from tests.trust.programs import Attention, Decode, Drawn, Im2col, Matmul, RaggedDot

FIRST_SEED = 1000  # Past those of the operations' own tests.
FAMILIES = {  # How to make a program, how many programs, and how many draws of each.
    "attention": (lambda seed: Attention(attention_cases.random_case(seed)), 20, 20),
    "functions": (lambda seed: Drawn(attention_functions.random_case(seed)), 12, 4),
    "matmul": (lambda seed: Matmul(matmul_cases.random_case(seed, largest=1500)), 30, 24),
    "gated_mlp": (lambda seed: Drawn(mlp_cases.random_case(seed)), 8, 3),
    "ragged_dot": (lambda seed: RaggedDot(ragged_cases.random_case(seed, largest=700)), 16, 15),
    "moe_mlp": (lambda seed: Drawn(moe_cases.random_case(seed)), 8, 4),
    "loss": (lambda seed: Drawn(loss_cases.random_case(seed)), 16, 4),
    "quantized": (lambda seed: Drawn(quantized_cases.random_case(seed)), 32, 3),
    "decode": (lambda seed: Decode(decode_tests.random_case(seed), step=seed % 3 == 0), 50, 14),
    "paged": (lambda seed: Decode(decode_cases.random_paged_case(seed), step=seed % 3 == 0), 30, 8),
    "paged_functions": (
        lambda seed: Decode(decode_cases.random_function_case(seed), step=seed % 3 == 0),
        16,
        4,
    ),
    "im2col": (lambda seed: Im2col(im2col_cases.random_case(seed)), 12, 15),
}


def with_poisoned_outputs(fn):
    """`fn`, writing its results into donated buffers with every bit set: NaN, in each floating-point type."""
    run = jax.jit(lambda outputs, *args: fn(*args), donate_argnums=0, keep_unused=True)
    shapes = jax.jit(fn).eval_shape

    def poison(like):
        return jnp.array(
            np.full(like.size * like.dtype.itemsize, 255, np.uint8).view(like.dtype).reshape(like.shape)
        )

    return lambda *args: jax.device_get(run(jax.tree.map(poison, shapes(*args)), *args))


def check(family, index, implementation, draws, test_name):
    program = FAMILIES[family][0](FIRST_SEED + index)
    run = with_poisoned_outputs(program.function(implementation))
    only = os.environ.get("JAX_CLUSTER_DRAW")
    for draw in [int(only)] if only else range(draws):
        arguments = program.draw(draw)
        try:
            program.check(arguments, run(*arguments))
        except AssertionError as error:
            pytest.fail(f"JAX_CLUSTER_DRAW={draw} pytest '{test_name}'\n{program}\n{error}", pytrace=False)
    if isinstance(program, Attention) and not only:
        program.finish()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "index"), [(name, i) for name in FAMILIES for i in range(FAMILIES[name][1])]
)
def test_random_cases(family, index, request):
    check(family, index, "kernel", FAMILIES[family][2], request.node.nodeid)


@pytest.mark.parametrize(
    ("family", "index"),
    [
        ("attention", 1),
        ("matmul", 0),
        ("ragged_dot", 0),
        ("decode", 0),
        ("decode", 2),
        ("im2col", 0),
    ],
)
def test_the_draws_on_the_definition(family, index, request):
    check(family, index, "xla", 2, request.node.nodeid)


def test_the_draws_of_a_program_share_their_shapes():
    for family, (make, _, _) in FAMILIES.items():
        program = make(FIRST_SEED + 3)
        first, second = (jax.tree.map(np.shape, jax.tree.leaves(program.draw(seed))) for seed in (1, 2))
        assert first == second, family


def test_a_failure_prints_its_reproduction(monkeypatch):
    monkeypatch.setattr(
        Matmul, "function", lambda self, how: lambda x: self.case.function(how)(x).at[0].add(64)
    )
    with pytest.raises(pytest.fail.Exception, match=r"^JAX_CLUSTER_DRAW=0 pytest 'some test'\n"):
        check("matmul", 0, "xla", 1, "some test")
