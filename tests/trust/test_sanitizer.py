"""compute-sanitizer on every kernel."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

from tests.trust import watched
from tests.trust.programs import every_kernel

TOOLS = ("memcheck", "racecheck", "synccheck")
OPTIONS = (
    "--error-exitcode=1",
    "--report-api-errors=no",
    "--kernel-name=kns=jax_cluster",
    "--target-processes=application-only",
    "--print-limit=4",
)


def run_watched(path, *watcher):
    """Its output. The time limit makes a hang show how far it got."""
    limit = "timeout", "--kill-after=5", os.environ.get("JAX_CLUSTER_SANITIZER_SECONDS", "150")
    run = subprocess.run(
        [*limit, *watcher, sys.executable, "-m", watched.__name__, path],
        cwd=pathlib.Path(__file__).parents[2],
        # With an allocation for each buffer, an access just outside one is noticed.
        env=os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, f"{watcher[1:2]} gave {run.returncode}:\n{run.stdout}{run.stderr[-2000:]}"
    return run.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("name", every_kernel())
def test_the_sanitizer_is_clean(name, tmp_path):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer")
    program, path = every_kernel()[name], tmp_path / "program"
    arguments = program.draw(0)
    take_results = watched.save(path, program.function("kernel"), arguments)
    for tool in TOOLS:
        report = run_watched(path, sanitizer, f"--tool={tool}", *OPTIONS)
        assert re.search(r"SUMMARY: 0 (errors|hazards)", report), report
        program.check(arguments, take_results())


def test_a_saved_program_runs_in_another_process(tmp_path):
    program, path = every_kernel()["decode-step"], tmp_path / "program"
    arguments = program.draw(0)
    take_results = watched.save(path, program.function("xla"), arguments)
    run_watched(path)
    program.check(arguments, take_results())
