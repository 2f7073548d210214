import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import linear_cross_entropy
from tests.ops.loss.cases import Case
from tests.ops.matmul.cases import BF16, E4M3, F32

X, LABELS, _ = Case(tokens=(5,), D=8, V=11, ignored=0).arguments()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": BF16(1)}, ValueError, r"x must have shape \[..., D\]"),
        ({"x": np.ones((5, 8), int)}, TypeError, "x must be a floating-point array"),
        ({"w": X["w"].T}, ValueError, r"w must have shape \[8, V\]"),
        ({"w": X["w"][:, :0]}, ValueError, "w must have a vocabulary"),
        ({"w": X["w"].astype(E4M3)}, TypeError, "w must have at least 16 bits"),
        ({"transpose_w": True}, ValueError, r"w must have shape \[V, 8\]"),
        ({"transpose_w": 1}, TypeError, "transpose_w must be True or False"),
        ({"labels": F32(LABELS)}, TypeError, "labels must hold integers"),
        ({"labels": LABELS > 0}, TypeError, "labels must hold integers"),
        ({"labels": LABELS[:, None]}, ValueError, r"labels must have shape \[5\]"),
        ({"bias": np.ones(8)}, ValueError, r"bias must have shape \[11\]"),
        ({"weights": np.ones(11)}, ValueError, r"weights must have shape \[5\]"),
        ({"weights": np.ones(5, complex)}, TypeError, "weights must be real"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1"),
        ({"label_smoothing": None}, TypeError, "label_smoothing must be a real number"),
        ({"z_loss": np.nan}, ValueError, "z_loss must be finite and not negative"),
        ({"logits_soft_cap": 0}, ValueError, "logits_soft_cap must be positive"),
        ({"reduction": None}, ValueError, "reduction must be"),
        ({"x": F32(X["x"]), "implementation": "kernel"}, ValueError, "x and w are float32"),
    ],
)
def test_errors_name_the_argument(changes, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: linear_cross_entropy(**X | {"labels": LABELS} | changes))


def test_one_token_needs_no_axis():
    one = jax.jit(linear_cross_entropy)(X["x"][2], X["w"], int(LABELS[2]))
    masked = jax.jit(linear_cross_entropy)(**X, labels=LABELS, weights=np.arange(5) == 2)
    assert one.shape == () and one == pytest.approx(float(masked), rel=1e-6)


def test_a_label_past_32_bits_does_not_wrap():
    assert np.isnan(jax.jit(lambda: linear_cross_entropy(**X, labels=np.int64(LABELS) + 2**32))())


def test_on_xla_there_is_a_second_derivative():
    x, w = F32(X["x"][0]), F32(X["w"])
    hessian = jax.jit(jax.hessian(lambda x: linear_cross_entropy(x, w, 3, implementation="xla")))(x)
    p = np.asarray(jax.nn.softmax(jnp.dot(x, w)))
    np.testing.assert_allclose(hessian, w @ (np.diag(p) - np.outer(p, p)) @ w.T, atol=1e-3)
