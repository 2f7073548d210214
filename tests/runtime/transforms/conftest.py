import jax
import pytest

from jax_cluster._runtime import dispatch


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """On an Auto mesh XLA divides a definition by itself, so those cases test the least of our code."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "path" in parameters and (parameters["path"], parameters.get("kind")) == ("xla_path", "auto"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def kernel_path_on_cpu(monkeypatch):
    """Sends calls down the kernels' path, rules and all. On CPU devices each launch ends in its definition."""
    monkeypatch.setattr(dispatch, "_machine_obstacle", lambda: None)
    with jax.default_device(jax.devices("cpu")[0]), dispatch.recorded_decisions() as decisions:
        yield
    assert all(decision.cause in (None, dispatch.XLA_ASKED_FOR) for decision in decisions), decisions


@pytest.fixture(scope="module", params=["kernel_path", "xla_path"])
def path(request):
    jax.clear_caches()  # A function that was traced on the other path would stay there.
    return request.param


@pytest.fixture
def each_path_on_cpu(path, request):
    if path == "kernel_path":
        request.getfixturevalue("kernel_path_on_cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        yield path
