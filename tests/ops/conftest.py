"""For the tests of the products, and of the operations that are made of them."""

import dataclasses
import threading

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret import race_detection_state, shared_memory
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster._runtime import dispatch, guard, hardware
from tests.support import interpreter_patches


@pytest.fixture(params=["xla", "passes", pytest.param("kernel", marks=pytest.mark.gpu)])
def implementation(request, monkeypatch):
    """With "passes", the kernel's path runs on the CPU, where each launch is its definition."""
    if request.param != "passes":
        yield request.param
        return
    monkeypatch.setattr(dispatch, "_machine_obstacle", lambda: None)
    with jax.default_device(jax.devices("cpu")[0]), dispatch.recorded_decisions() as decisions:
        yield None
    assert {decision.backend for decision in decisions} == {"kernel"}


@pytest.fixture
def kernels_run_as_their_definitions(monkeypatch):
    """Even where the kernel is asked for by name."""
    monkeypatch.setattr(dispatch, "_machine_obstacle", lambda: None)
    monkeypatch.setattr(guard, "_require_gpu", lambda *_: None)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def two_multiprocessors(monkeypatch):
    monkeypatch.setattr(hardware, "target_device", lambda: dataclasses.replace(hardware.H100, sm_count=2))
    yield
    jax.clear_caches()


@pytest.fixture
def repeating_a_store_is_no_race(monkeypatch):
    """Tiles overlap at the edges. Fresh outputs hold NaN, so anything else was stored by another tile."""
    interpreter_patches.install()
    store = shared_memory.GPUSharedMemory.store_buffer_content
    in_global_memory = shared_memory.get_memory_space_idx(plgpu.GMEM)
    check, storing = race_detection_state.GPURaceDetectionState.check_write, threading.Lock()

    def store_checking_repeats(self, key, access, value, thread, **kwargs):
        if key.memory_space_id != in_global_memory:
            return store(self, key, access, value, thread, **kwargs)
        with storing:
            old, *_ = self.get_buffer_content(key, access, thread, **kwargs | {"increment_clock": False})
            if old is not None:
                before, after = (
                    np.asarray(x, np.float32)[tuple(map(slice, old.shape))] for x in (old, value)
                )
                assert (np.isnan(before) | (before == after)).all(), "two tiles stored different values"
            return store(self, key, access, value, thread, **kwargs)

    def check_unless_global(self, thread, clock, key, *args, **kwargs):
        if key.memory_space_id != in_global_memory:
            check(self, thread, clock, key, *args, **kwargs)

    monkeypatch.setattr(shared_memory.GPUSharedMemory, "store_buffer_content", store_checking_repeats)
    monkeypatch.setattr(race_detection_state.GPURaceDetectionState, "check_write", check_unless_global)
