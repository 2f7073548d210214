import jax
import pytest

from jax_cluster import _dispatch


@pytest.fixture
def kernel_path_on_cpu(monkeypatch):
    """Sends calls down the kernels' path, rules and all. On CPU devices each launch ends in its definition."""
    monkeypatch.setattr(_dispatch, "_machine_obstacle", lambda: None)
    with jax.default_device(jax.devices("cpu")[0]), _dispatch.recorded_decisions() as decisions:
        yield
    assert all(decision.cause in (None, _dispatch.XLA_ASKED_FOR) for decision in decisions), decisions
