"""Data, tensor and context parallelism give one device's losses, in one process and in two."""

import json
import os
import pathlib
import shlex
import socket
import subprocess
import sys

import numpy as np
import pytest

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# Takes the kernels' path, whose launches end in their definitions on a CPU, and keeps Gloo on loopback.
LAUNCHER = """
import functools, runpy, warnings
from jax._src.lib import _jax
from jax_cluster._runtime import dispatch
dispatch._machine_obstacle = lambda: None
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
with dispatch.recorded_decisions() as decisions:
    runpy.run_path("train_parallel.py", run_name="__main__")
assert decisions and not any(decision.cause for decision in decisions), decisions
"""


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    common = f"--model {folder} --random-weights --dtype bfloat16 --steps 4 --batch 2 --length 32 --learning-rate 3e-3"

    def start(devices, options="", **environment):
        environment |= {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
            "PYTHONPATH": str(EXAMPLES.parent),
        }
        command = [sys.executable, "-c", LAUNCHER, *common.split(), *options.split()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=EXAMPLES, env=os.environ | environment, **pipes)

    return start


def losses(*processes):
    try:
        outputs = [process.communicate(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), outputs
    return [
        float(line.split()[-1]) for out, _ in outputs for line in out.splitlines() if line.startswith("step")
    ]


@pytest.fixture(scope="module")
def on_one_device(start):
    expected = losses(start(1))
    assert len(expected) == 4 and expected[-1] < expected[0] - 0.5
    return expected


def test_eight_devices(start, on_one_device):
    np.testing.assert_allclose(losses(start(8, "--tensor 2 --context 2")), on_one_device, rtol=2**-8)


@pytest.mark.slow
def test_a_ring_through_two_processes(start, on_one_device):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = f"--tensor 2 --context 2 --distributed --coordinator {address} --processes 2 --process-id"
    processes = [start(2, f"{options} {index}", JAX_COORDINATOR_BIND_ADDRESS=address) for index in range(2)]
    np.testing.assert_allclose(losses(*processes), on_one_device, rtol=2**-8)


def test_a_mesh_that_does_not_fit_is_refused(start):
    process = start(8, "--tensor 4")
    assert "key heads and the MLP's width must divide into 4 parts" in process.communicate()[1]
    assert process.returncode == 2


@pytest.mark.slow
def test_the_manuals_command_trains_a_tiny_model():
    page = (EXAMPLES.parent / "docs/sharding.md").read_text().replace("\\\n", "")
    (command,) = [line for line in page.splitlines() if "python examples/train_parallel.py" in line]
    assert "--model examples/tiny" in command  # The default model would exhaust the memory.
    command = command.replace("./run python", shlex.quote(sys.executable))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    assert len(losses(subprocess.Popen(["env", *shlex.split(command)], cwd=EXAMPLES.parent, **pipes))) == 3
