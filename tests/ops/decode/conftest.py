import math

import pytest

from jax_cluster._ops.decode import launch
from jax_cluster._ops.decode.kernel import call as xqa

_KERNELS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("xqa", "paged")]


@pytest.fixture
def paged_kernel(monkeypatch):
    """Leaves XQA only the caches of another 16-bit type than the query's, which the paged kernel refuses."""
    monkeypatch.setattr(xqa, "covers", lambda x: x.k.dtype != x.query.dtype and x.k.dtype.itemsize == 2)


@pytest.fixture
def xqa_kernel(monkeypatch):
    """Gives it any number of rows, as where the paged kernel refuses the cache's dtype."""
    monkeypatch.setattr(launch, "_PAGED_FROM_ROWS", math.inf)


@pytest.fixture(params=_KERNELS)
def each_kernel(request):
    request.getfixturevalue(f"{request.param}_kernel")


@pytest.fixture(params=["xla", *_KERNELS])
def implementation(request):
    if request.param != "xla":
        request.getfixturevalue(f"{request.param}_kernel")
    return "xla" if request.param == "xla" else "kernel"
