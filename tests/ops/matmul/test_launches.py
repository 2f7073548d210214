"""The path around the kernel (layouts, batches, gradients, `vmap`), with each launch replaced by its definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

from jax_cluster import dot_general, gated_matmul, matmul
from jax_cluster._ops.matmul import reference, vjp
from jax_cluster._ops.matmul.vjp import launch
from jax_cluster._runtime import dispatch
from tests.ops.matmul.cases import (
    BF16,
    E4M3,
    F16,
    F32,
    Case,
    assert_same,
    check_bad_cotangent,
    check_gradients,
    integers,
    random_case,
)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Calls take the kernel's path, and their launches are listed."""
    seen = []

    def launch(operands, options):
        seen.append((operands, options))
        return reference.definition(operands, options)

    monkeypatch.setattr(dispatch, "_machine_obstacle", lambda: None)
    monkeypatch.setattr(vjp, "launch", launch)
    with jax.default_device(jax.devices("cpu")[0]):
        yield seen


@pytest.mark.parametrize("seed", range(12))
def test_random_cases_and_their_gradients(seed, launches):
    case = random_case(seed, 20)
    case.check(implementation=None)
    assert len(launches) == 1
    check_gradients(case, implementation=None)


@pytest.mark.parametrize(
    "batches", [((2, 1), (1, 3)), ((3,), (2, 3)), ((2, 1), (2, 3)), ((2, 3, 4), (4,)), ((2, 3, 1), (1, 1, 4))]
)
def test_broadcasting_copies_nothing(batches, launches):
    Case(5, 6, 7, batches=batches).check(implementation=None)
    ((operands, _),) = launches
    assert (operands.a.size, operands.b.size) == (35 * np.prod(batches[0]), 42 * np.prod(batches[1]))


def test_interleaved_broadcasting():
    check_gradients(Case(5, 6, 7, batches=((2, 1, 3), (4, 1)), extras="rows columns"), implementation=None)


@pytest.mark.parametrize(
    ("argnums", "products"), [((0,), 1), ((1,), 1), ((2,), 0), ((0, 1, 2), 2), ((3,), 1)]
)
def test_only_the_gradients_asked_for_are_computed(argnums, products, launches):
    loss = lambda a, b, bias, scale: matmul(a, b, bias=bias, scale_a=scale).astype(F32).sum()
    jax.grad(loss, argnums)(integers(0, (4, 8)), integers(1, (8, 16)), jnp.ones(16), 2.0)
    assert len(launches) == 1 + products


def test_float16_gradients_survive_tiny_and_huge_cotangents():
    a, b = integers(0, (4, 8), F16), integers(1, (8, 16), F16)
    for scale, cotangent in ((2.0**40, 2.0**-40), (2.0**-10, 2.0**20)):
        gradient = jax.grad(
            lambda a: (matmul(a * 2.0**-3, b, scale_b=scale, out_dtype=F32) * cotangent).sum()
        )(a)
        expected = np.ones((4, 16)) @ b.astype(F32).T * scale * cotangent / 8
        assert_same(gradient, expected.astype(F16))
    tall = jnp.ones((4096, 8), F16)
    gradient = jax.grad(lambda b: (matmul(tall, b, out_dtype=F32) * 2.0**-26).sum())(b)
    assert_same(gradient, np.full((8, 16), 2.0**-14, F16))


def float16_gradients(product, cotangent, *operands):
    return jax.device_get(jax.jit(lambda *x: jax.vjp(product, *x)[1](cotangent))(*operands))


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 2.0**100])
@pytest.mark.parametrize("layout", ["nn", "tt"])
def test_a_bad_float16_cotangent_spoils_only_its_row_and_column(layout, bad, implementation):
    check_bad_cotangent(layout, bad, implementation=implementation)


@pytest.mark.parametrize("form", ["batched", "shared weight", "vmap", "gated"])
def test_float16_gradients_of_very_different_sizes_are_all_exact(form, monkeypatch):
    """Rows and columns differ by more than float16's whole range."""
    monkeypatch.setattr(vjp, "launch", launch)
    a, b = integers(0, (2, 6, 8), F16), integers(1, (8, 16) if form == "shared weight" else (2, 8, 16), F16)
    cotangent = integers(2, (2, 6, 16), F32, bound=1) / 1024
    cotangent[0, 0, 9], cotangent[1, 3, 5] = 2.0**60, 2.0**80

    def product(a, b):
        if form == "gated":
            return gated_matmul(a, b, b[..., ::-1], combine=jnp.add, out_dtype=F32)
        return matmul(a, b, out_dtype=F32)

    plain = (lambda a, b: a @ (b + b[..., ::-1])) if form == "gated" else jnp.matmul
    ours = float16_gradients(jax.vmap(product) if form == "vmap" else product, cotangent, a, b)
    exact = float16_gradients(plain, cotangent, a.astype(F32), b.astype(F32))
    for gradient, expected, huge in zip(ours, exact, (-1, -2), strict=True):
        ordinary = np.broadcast_to(np.abs(expected).max(huge, keepdims=True) < 1, expected.shape)
        assert ordinary.mean() > 0.3
        np.testing.assert_array_equal(gradient[ordinary], expected[ordinary])


def test_a_callable_keeps_its_own_derivative():
    straight_through = lambda x: x + lax.stop_gradient(jnp.sign(x) - x)
    a, b = integers(0, (4, 8)), integers(1, (8, 16))
    gradient = lambda **how: jax.grad(lambda a: matmul(a, b, **how).astype(F32).sum())(a)
    assert_same(gradient(activation=straight_through), gradient())


@pytest.mark.parametrize(
    ("lhs", "rhs", "numbers", "copies"),
    [
        ((2, 3, 4), (4, 5), (((2,), (0,)), ((), ())), 0),
        ((2, 3, 4, 5), (4, 5, 6), (((3, 2), (1, 0)), ((), ())), 0),
        ((2, 3, 4), (4, 5, 6), (((2,), (0,)), ((), ())), 0),
        ((2, 4, 3), (2, 5, 4), (((1,), (2,)), ((0,), (0,))), 0),
        ((3, 2, 4), (5, 2, 4), (((2,), (2,)), ((1,), (1,))), 2),
        ((4, 3, 5), (5, 4), (((0, 2), (1, 0)), ((), ())), 2),
        ((3,), (4,), (((), ()), ((), ())), 0),
        ((4,), (4,), (((0,), (0,)), ((), ())), 0),
        ((), (), (((), ()), ((), ())), 0),
    ],
)
def test_dot_general(lhs, rhs, numbers, copies, launches):
    operands = integers(0, lhs), integers(1, rhs)
    ours, pull_back = jax.vjp(lambda *x: dot_general(*x, numbers), *operands)
    expected, expected_pull_back = jax.vjp(lambda *x: lax.dot_general(*x, numbers), *operands)
    assert launches
    cotangent = integers(2, expected.shape)
    jax.tree.map(assert_same, (ours, pull_back(cotangent)), (expected, expected_pull_back(cotangent)))
    assert (
        str(jax.make_jaxpr(lambda *x: dot_general(*x, numbers))(*operands))
        .split("custom_vjp")[0]
        .count("transpose[")
        == copies
    )


@pytest.mark.parametrize(
    ("numbers", "options"),
    [
        (((1, 0), ((), ())), {}),
        (((np.int64(0), np.int32(1)), ([], [])), {"precision": "fastest"}),
        ([[np.array([1]), range(1)], [(), ()]], {"precision": ("high", "highest")}),
        (((1, 1), (0, 0)), {"precision": lax.Precision.HIGHEST, "preferred_element_type": "float32"}),
        (None, {"precision": "DEFAULT", "preferred_element_type": float, "out_sharding": None}),
    ],
)
def test_dot_general_takes_what_lax_takes(numbers, options, launches):
    a = integers(0, (8, 8))
    assert_same(dot_general(a, a, numbers, **options), lax.dot_general(a, a, numbers, **options))
    assert launches


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="needs lax.dot_general's reduction_order")
def test_a_reduction_order_is_not_dropped():
    a, numbers = integers(0, (8, 8)), ((1, 0), ((), ()))
    with pytest.raises(ValueError, match="reduction_order is given"):
        jax.eval_shape(lambda: dot_general(a, a, numbers, reduction_order="linear", implementation="kernel"))


@pytest.mark.parametrize(
    "shapes", [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((3, 0), (0, 2)), ((0, 2, 4), (4, 3))]
)
def test_vectors_and_empty_operands(shapes):
    operands = [integers(seed, shape) for seed, shape in enumerate(shapes)]
    outcome = lambda f: jax.value_and_grad(lambda *x: f(*x).astype(F32).sum(), (0, 1))(*operands)
    jax.tree.map(assert_same, outcome(matmul), outcome(jnp.matmul))


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)])
def test_vmap_of_gradients(in_axes, monkeypatch):
    monkeypatch.setattr(vjp, "launch", launch)  # On a CPU the real launch lowers to its definition too.
    shapes = (2, 5, 8), (8, 16), (16,)
    operands = [
        integers(i, (3, *s) if axis == 0 else s)
        for i, (s, axis) in enumerate(zip(shapes, in_axes, strict=True))
    ]

    def outcome(implementation):
        def loss(a, b, bias):
            return gated_matmul(
                a, b, b[::-1], activation="relu", bias_up=bias, out_dtype=F32, implementation=implementation
            ).sum()

        return jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 2)), in_axes))(*operands)

    (value, (d_a, d_bias)), (expected, (expected_d_a, expected_d_bias)) = outcome(None), outcome("xla")
    jax.tree.map(assert_same, (value, d_bias), (expected, expected_d_bias))
    # XLA rounds each term.
    np.testing.assert_allclose(d_a.astype(F32), expected_d_a.astype(F32), rtol=2**-7, atol=1)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("x_spec", "w_spec"),
    [
        (P("x", "y", None), P(None, None)),
        (P("x", None, None), P(None, "y")),
        (P(None, "x", "y"), P("y", None)),
        (P("x", None, None), P("x", "y")),
    ],
)
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_sharded_operands_give_the_same_gradients(x_spec, w_spec, axis_type, implementation, monkeypatch):
    monkeypatch.setattr(vjp, "launch", launch)
    operands = integers(0, (4, 6, 8)), integers(1, (8, 16)), integers(2, (16,))

    def loss(x, w, bias):
        out = matmul(x, w, bias=bias, activation="relu", scale_a=2, implementation=implementation)
        return (
            (out + gated_matmul(x, w, w, activation=None, implementation=implementation) * 0)
            .astype(F32)
            .sum()
        )

    outcome = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    expected = outcome(*operands)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        jax.tree.map(assert_same, outcome(*jax.device_put(operands, (x_spec, w_spec, P()))), expected)


def test_x64():
    with jax.enable_x64():
        a, b = integers(0, (4, 16), E4M3), integers(1, (16, 8), E4M3)
        function = lambda s, **how: matmul(
            a, b, scale_a=s, bias=np.arange(8), activation=lambda x: jnp.where(x > 0, x, 0), **how
        )
        outcome = lambda **how: jax.value_and_grad(lambda s: function(s, **how).astype(F32).sum())(
            np.float64(2)
        )
        jax.tree.map(assert_same, outcome(), outcome(implementation="xla"))
        assert function(2.0).dtype == BF16
