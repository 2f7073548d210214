"""The accuracy rule: a kernel may be about as far from the exact result as plain low-precision code is."""

import jax.numpy as jnp
import numpy as np


def _float64(x):
    return np.asarray(x).astype(np.float64)


def assert_accurate(ours, exact, plain, *, factor=2, what="result"):
    """max |ours - exact| <= factor * max |plain - exact| + one rounding of the output."""
    assert ours.shape == exact.shape == plain.shape, f"{what}: shape {ours.shape}, expected {exact.shape}"
    if not ours.size:
        return
    half_ulp = float(jnp.finfo(ours.dtype).eps) / 2
    ours, exact, plain = _float64(ours), _float64(exact), _float64(plain)
    assert np.isfinite(exact).all() and np.isfinite(plain).all(), f"{what}: the references are not finite"
    allowed = factor * np.abs(plain - exact).max() + half_ulp * np.abs(exact).max()
    _assert_within(ours, exact, allowed, what)


def assert_residual(ours, exact, what="residual"):
    """Within 1e-3 * max(1, |exact|), and -inf exactly where no key is visible."""
    assert ours.shape == exact.shape, f"{what}: shape {ours.shape}, expected {exact.shape}"
    ours, exact = _float64(ours), _float64(exact)
    empty = np.isneginf(exact)
    np.testing.assert_array_equal(np.isneginf(ours), empty, err_msg=f"{what}: rows with no key")
    ours, exact = np.where(empty, 0, ours), np.where(empty, 0, exact)
    _assert_within(ours, exact, 1e-3 * np.maximum(1, np.abs(exact)), what)


def _assert_within(ours, exact, allowed, what):
    error = np.abs(ours - exact)
    wrong = np.argwhere(~(error <= allowed))  # NaN is wrong too.
    if len(wrong):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{what}: {len(wrong)} of {ours.size} wrong ({np.isnan(ours).sum()} NaN), in the box "
            f"{wrong.min(0).tolist()} to {wrong.max(0).tolist()}; largest error {np.nan_to_num(error).max():.3g}, "
            f"allowed {np.max(allowed):.3g}; at {first} got {ours[first]:.5g}, expected {exact[first]:.5g}"
        )
