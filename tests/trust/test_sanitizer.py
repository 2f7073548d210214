"""compute-sanitizer on every kernel. Run as a module, this file is the program that it watches."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import jax
import pytest

from tests.trust.programs import every_kernel

GROUPS = {
    "attention": "attention$|attention-h256",
    "attention-options": "attention-(h64|masks|split)",
    "matmul": "matmul",
    "cuda": "decode|im2col",
}


def test_the_groups_cover_every_kernel():
    assert all(re.match("|".join(GROUPS.values()), name) for name in every_kernel())


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "synccheck", "racecheck"])
@pytest.mark.parametrize("group", GROUPS)
def test_the_sanitizer_is_clean(group, tool):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    options = [
        f"--tool={tool}",
        "--error-exitcode=1",
        "--report-api-errors=no",
        "--kernel-name=kns=jax_cluster",
    ]
    command = [
        *(
            "timeout",
            os.environ.get("JAX_CLUSTER_SANITIZER_SECONDS", "300"),
        ),  # So that a hang shows where it is.
        sanitizer,
        *options,
        "--print-limit=4",
        sys.executable,
        "-m",
        "tests.trust.test_sanitizer",
        GROUPS[group],
    ]
    # With an allocation for each buffer, an access just outside one is noticed.
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    run = subprocess.run(
        command, cwd=pathlib.Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0 and re.search(r"SUMMARY: 0 (errors|hazards)", run.stdout), (
        run.stdout + run.stderr[-2000:]
    )


if __name__ == "__main__":
    for name, program in every_kernel().items():
        if re.match(sys.argv[1], name):
            print(name, flush=True)
            arguments = program.draw(0)
            program.check(arguments, jax.device_get(jax.jit(program.function("kernel"))(*arguments)))
