"""The tests that need no GPU notice slips in the kernels. Each is planted in a copy of the package."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.test_docs import IN_THE_COPY, ROOT


class Fault(NamedTuple):
    file: str  # In the package.
    text: str
    replacement: str
    test: str  # A node id, from tests/.


RAGGED = "ops/ragged_dot/test_interpreted.py::test_exact"
AT_THE_HEIGHTS = f"{RAGGED}[194x64x64-4groups-bfloat16-96x64]"
LOSS = "ops/loss/test_values.py::test_the_interpreted_kernels"
QUANTIZED = "ops/quantize/test_interpreted.py::test_accurate"
FLOAT4 = (
    f"{QUANTIZED}[weights=float4_e2m1fn/32/1/float8_e8m0fnu/None,n=288,k=512,operation=gated,transposed=True,"
    "gradients=True,config=24x128xNonex1x1x1x1]"
)
TILE_LISTS = (
    "ops/attention/test_functions.py::test_no_visible_tile_is_skipped_and_no_hidden_logit_is_in_a_clear_one"
)
PAGED = "ops/decode/test_paged.py::test_interpreted"
FUNCTIONS = "ops/attention/test_functions.py::test_interpreted"

FAULTS = {
    "ragged rows: a last tile is cut a row short": Fault(
        "_ops/ragged_dot/kernel/rows.py",
        "return end_row - row\n",
        "return end_row - row - 1\n",
        AT_THE_HEIGHTS,
    ),
    "ragged rows: a piece that ends its group is not stored": Fault(
        "_ops/matmul/kernel/epilogue.py",
        "pl.when(rows >= store.piece.rows)",
        "pl.when(rows > store.piece.rows)",
        AT_THE_HEIGHTS,
    ),
    "ragged contraction: the next group's first row is kept": Fault(
        "_ops/ragged_dot/kernel/contraction.py",
        "(start <= row) & (row < end)",
        "(start <= row) & (row <= end)",
        f"{RAGGED}[600x72x40-8groups-bfloat16-float32]",
    ),
    "ragged contraction: only one operand is cleared": Fault(
        "_ops/ragged_dot/kernel/contraction.py",
        "clear(b.panel(slot, consumer * plan.panels + panel).at[rows])",
        "pass",
        f"{RAGGED}[336x264x128-5groups-bfloat16-transposed-128x256]",
    ),
    "moe: the next device's first expert counts as here": Fault(
        "_ops/moe/routing.py",
        "(experts < count)",
        "(experts <= count)",
        "runtime/transforms/test_sharded_experts.py::test_moe_mlp[kernel_path-tokens and experts-auto]",
    ),
    "moe: gathered rows are published before they land": Fault(
        "_pipeline/gather.py",
        "self._publish(step - 1, later_gathers=1)",
        "self._publish(step - 1, later_gathers=2)",
        "ops/ragged_dot/test_compiled.py::test_gathered_rows_have_landed_when_their_slot_is_full",
    ),
    "loss: a column past the vocabulary counts": Fault(
        "_ops/loss/kernel/steps.py",
        "(column < columns.stop - first)",
        "(column <= columns.stop - first)",
        f"{LOSS}[tokens=(12,),V=75,bias=low,gradients=False]",
    ),
    "loss: the sum is not rescaled to a new maximum": Fault(
        "_ops/loss/kernel/steps.py",
        "row_sum *= exp(row_max - new_max)",
        "pass",
        f"{LOSS}[tokens=(20,),V=640,D=320,smoothing=0.1,gradients=False]",
    ),
    "loss: the exponentials lack the cap's derivative": Fault(
        "_ops/loss/kernel/steps.py",
        "exponentials *= cap_derivative(logits, options.soft_cap)",
        "pass",
        f"{LOSS}[tokens=(140,),V=400,D=128,transposed=True,bias=far,cap=200.0,reduction=none]",
    ),
    "widening: float4 takes a neighbouring block's scale": Fault(
        "_ops/matmul/kernel/step_scales.py",
        "self.of_blocks[part.chunk * PANEL // depth :]",
        "self.of_blocks[part.chunk :]",
        FLOAT4,
    ),
    "widening: a float32 scale loses its second term": Fault(
        "_ops/matmul/kernel/widening_loop.py",
        "codes * high.astype(dtype) + codes * low",
        "codes * high.astype(dtype)",
        "ops/quantize/test_interpreted.py::test_a_float32_scale_does_not_shrink_the_weights",
    ),
    "scales: a tile's place in its box is forgotten": Fault(
        "_ops/matmul/kernel/scales.py",
        "if self.tile % (self.block * self.unit):",
        "if self.tile % self.block:",
        FLOAT4,
    ),
    "float8: a slot is released before its scales are read": Fault(
        "_ops/matmul/kernel/float8_loops.py",
        "both, found = with_accumulators(sum_of_step, 2 * PANEL)\n        pipeline.release(step)",
        "pipeline.release(step)\n        both, found = with_accumulators(sum_of_step, 2 * PANEL)",
        f"{QUANTIZED}[weights=float8_e4m3fn/128/128/float32/None,m=200,n=136,operation=ragged,"
        "rows=float8_e4m3fn/128/1/float32/None,bias=True,config=128x128xNonex1x1x1x1]",
    ),
    "float8: a square's scale comes from half of it": Fault(
        "_ops/quantize/kernel/call.py",
        "(_largest(rows(half)) for half in _HALVES)",
        "(_largest(rows(0)) for half in _HALVES)",
        f"{QUANTIZED}[recipe=float8_blocks,n=144,k=144]",
    ),
    "gated_mlp: the branches are swapped": Fault(
        "_ops/matmul/kernel/steps.py",
        'read("gate"), read("up")',
        'read("up"), read("gate")',
        "ops/matmul/test_mlp.py::test_interpreted[early]",
    ),
    "gated_mlp: a result overwrites the next piece's gate": Fault(
        "_ops/matmul/kernel/epilogue.py",
        "else uses[dtype]\n",
        "else uses[dtype] + 1\n",
        "ops/matmul/test_interpreted.py::test_gated_mlps_results_spare_the_operands_of_later_pieces",
    ),
    "paged: the slot after the last is not cleared": Fault(
        "_ops/decode/kernel/paged/mask.py",
        "(slot < item.high)",
        "(slot <= item.high)",
        f"{PAGED}[mixed batch]",
    ),
    "paged: a tile with one hidden slot is not masked": Fault(
        "_ops/decode/kernel/paged/planner.py",
        "in_range(first + 1)",
        "in_range(first + 2)",
        f"{PAGED}[three parts]",
    ),
    "paged: the merge skips the third part": Fault(
        "_ops/decode/kernel/paged/merge.py",
        "lax.fori_loop(2, item.parts",
        "lax.fori_loop(3, item.parts",
        f"{PAGED}[three parts]",
    ),
    "paged: the follower frees the weights before it reads them": Fault(
        "_ops/decode/kernel/paged/wide.py",
        "        weights = plgpu.load(self.handover.weights, layout=MATRIX)\n"
        "        after = Statistics(*(read(ref, PER_ROW) for ref in self.handover.statistics))\n"
        "        ptx.finish_loads()\n"
        "        self.ring.release(step.number)\n",
        "        self.ring.release(step.number)\n"
        "        weights = plgpu.load(self.handover.weights, layout=MATRIX)\n"
        "        after = Statistics(*(read(ref, PER_ROW) for ref in self.handover.statistics))\n",
        f"{PAGED}[latent]",
    ),
    "paged: a latent tile's last panel is not cleared": Fault(
        "_ops/decode/kernel/paged/wide.py",
        "@pl.loop(0, plan.value_width // PANEL)",
        "@pl.loop(0, plan.value_width // PANEL - 1)",
        f"{PAGED}[three parts]",
    ),
    "paged: a function gets the head's place in its group": Fault(
        "_ops/decode/kernel/paged/scores.py",
        "self.rows.heads - 1) + work.head",
        "self.rows.heads - 1)",
        "ops/decode/test_functions.py::test_interpreted[packed]",
    ),
    "tile lists: a tile that one head sees whole is clear for its group": Fault(
        "_ops/attention/kernel/tile_lists.py",
        "by_group(shown.low).all(axis=2)",
        "by_group(shown.low).any(axis=2)",
        f"{TILE_LISTS}[touching-1]",
    ),
    "tile lists: < holds where two intervals touch": Fault(
        "_ops/attention/kernel/tile_lists.py",
        "Interval(x.high < y.low, ~(x.low >= y.high))",
        "Interval(x.high <= y.low, ~(x.low >= y.high))",
        f"{TILE_LISTS}[touching-2]",
    ),
    "dropout: the kernel for dQ forgets it": Fault(
        "_ops/attention/kernel/backward_query.py",
        "inputs.scoring.through_dropout(d_weights[...], kept)",
        "d_weights[...]",
        f"{FUNCTIONS}[everything]",
    ),
    "captured vectors: every example reads the first one's": Fault(
        "_ops/attention/kernel/fields.py",
        "broadcast_index(self.array, place.batch_index, tiling.batch)",
        "0",
        f"{FUNCTIONS}[captured vectors]",
    ),
    "padding: the output's cotangent is not cleared": Fault(
        "_ops/attention/kernel/backward.py",
        "of_queries(x.d_output, query_lengths,",
        "of_queries(x.d_output, None,",
        "ops/attention/test_interpreted.py::test_kernels[lengths_and_sinks]",
    ),
}

# Runs a test, and writes down each exception with the file that raised it.
RUN_AND_RECORD = """
import json, pathlib, pytest
raised = []
class Recorder:
    def pytest_runtest_makereport(self, call):
        if error := call.excinfo:
            raised.append([call.when, error.typename, str(error.traceback[-1].path), str(error.value)])
status = pytest.main([sys.argv[1], "-q", "-m", "not gpu", "-p", "no:cacheprovider", "--tb=short"], [Recorder()])
pathlib.Path("raised.json").write_text(json.dumps(raised))
sys.exit(status)
"""


def test_each_text_occurs_once_and_each_test_exists():
    for name, fault in FAULTS.items():
        assert (ROOT / "jax_cluster" / fault.file).read_text().count(fault.text) == 1, name
        file, function = re.match(r"(.*?)::(\w+)", fault.test).groups()
        assert f"\ndef {function}(" in (ROOT / "tests" / file).read_text(), name


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_noticed(name, tmp_path):
    fault = FAULTS[name]
    package = shutil.copytree(
        ROOT / "jax_cluster", tmp_path / "jax_cluster", ignore=shutil.ignore_patterns("__pycache__")
    )
    source = package / fault.file
    source.write_text(source.read_text().replace(fault.text, fault.replacement))
    command = [sys.executable, "-c", IN_THE_COPY + RUN_AND_RECORD, f"{ROOT}/tests/{fault.test}"]
    status = subprocess.run(command, cwd=tmp_path, timeout=500).returncode
    assert status == pytest.ExitCode.TESTS_FAILED, "the test passed, was skipped or did not run"

    ((phase, kind, file, message),) = json.loads((tmp_path / "raised.json").read_text())
    assert (phase, kind) == ("call", "AssertionError"), message
    # An assertion in the package or in JAX would have stopped the kernel before it had any results.
    assert Path(file).is_relative_to(ROOT / "tests") or "numpy/testing" in file, file
    assert "no kernel ran" not in message
