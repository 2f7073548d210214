import dataclasses
import subprocess

import jax
import pytest

from jax_cluster import DeviceInfo, device_info
from jax_cluster._runtime import hardware

AMPERE = {"bfloat16", "cp_async"}
WITH_TMA = AMPERE | {"float8", "tma", "im2col", "clusters"}


@pytest.mark.parametrize(
    ("capability", "features"),
    [
        ((7, 0), set()),
        ((7, 5), set()),
        ((8, 0), AMPERE),
        ((8, 6), AMPERE),
        ((8, 9), AMPERE | {"float8"}),
        ((9, 0), WITH_TMA | {"wgmma"}),
        ((10, 0), WITH_TMA),
        ((12, 0), WITH_TMA),
    ],
)
def test_features_follow_the_capability(capability, features):
    assert DeviceInfo(name="some GPU", compute_capability=capability).features == features


def test_a_cpu_has_an_answer():
    info = device_info(jax.devices("cpu")[0])
    assert (info.name, info.compute_capability, info.sm_count, info.features) == ("cpu", None, 0, set())
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.sm_count = 1


@pytest.mark.parametrize("default", ["cpu", "device"])
def test_follows_the_default_device(default):
    with jax.default_device(jax.devices("cpu")[0] if default == "device" else default):
        assert device_info().name == "cpu"
        assert hardware.target_device() == hardware.H100


def test_only_devices_are_taken():
    with pytest.raises(TypeError, match=r"device must be a jax\.Device.*got 0"):
        device_info(0)


@pytest.mark.gpu
def test_the_drivers_answers():
    info, device = device_info(), jax.devices()[0]
    assert info.name in subprocess.check_output(["nvidia-smi", "-L"], text=True)
    assert info.sm_count == device.core_count and 40 << 20 <= info.l2_bytes <= 60 << 20
    assert 1.9e12 < info.memory_bandwidth < 5.1e12
    per_card = {name: getattr(info, name) for name in ("name", "sm_count", "l2_bytes", "memory_bandwidth")}
    assert info == dataclasses.replace(hardware.H100, **per_card)
