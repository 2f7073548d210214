"""The choice of configs, and the geometry that follows from one."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster import MatmulConfig
from jax_cluster._ops.matmul.kernel import cost
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.problem import Problem
from jax_cluster._runtime.hardware import H100
from jax_cluster.primitives.schedule import banded_position

BF16, F32 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)
H200 = dataclasses.replace(H100, memory_bandwidth=4.8e12)


def problem(m, n, k, **fields):
    return Problem(m=m, n=n, k=k, **{"result_dtypes": (BF16,)} | fields)


def default_plan(problem, device=H100):
    return Plan(problem, cost.candidates(problem, device)[0], device)


def random_problem(seed):
    rng = np.random.default_rng(seed)
    m, n, k = (int(2 ** rng.uniform(0, 12)) * unit for unit in rng.choice([1, 8, 64], 3).tolist())
    return problem(
        m,
        n,
        k,
        **[
            {},
            {"transpose_a": True, "batch": 3},
            {"itemsize": 1, "transpose_b": True, "promotes": True, "row_vectors": 1, "column_vectors": 2},
            {"branches": 2, "result_dtypes": (BF16, F32, F32), "column_vectors": 2},
            {"residual_dtype": F32, "terms": 2},
        ][seed % 5],
    )


@pytest.mark.parametrize("seed", range(15))
def test_every_candidate_covers_the_problem(seed):
    problem = random_problem(seed)
    plans = [Plan(problem, config, H100) for config in cost.candidates(problem, H100)]
    assert plans[1:] == sorted(plans[1:], key=cost.microseconds)
    assert (1 - cost.CERTAIN_GAIN) * cost.microseconds(plans[0]) <= min(map(cost.microseconds, plans))
    assert len({plan.config for plan in plans}) == len(plans)
    for plan in plans:
        config, classes = plan.config, plan.row_classes
        assert plan.tiles_per_class * config.cluster_m * plan.tile_m * classes >= problem.m
        assert (plan.last_row + plan.tile_m) * classes >= problem.m and problem.m % classes == 0
        assert plan.tile_columns * config.cluster_n * plan.tile_n >= problem.n
        assert plan.last_column + plan.tile_n >= problem.n
        early = max(row * problem.k % (plan.a_alignment // problem.itemsize) for row in range(classes))
        assert plan.steps_per_term * plan.tile_k * config.split_k * config.cluster_k >= problem.k + early
        assert sum(rows for _, rows in plan.row_spans) == plan.tile_m
        assert plan.shared_memory_bytes <= H100.shared_memory_per_block


@pytest.mark.parametrize("seed", range(15))
def test_only_the_references_favourite_goes_ahead_of_a_faster_config(seed):
    problem = random_problem(seed)
    reference, own = (
        [Plan(problem, x, card) for x in cost.candidates(problem, card)] for card in (H200, H100)
    )
    assert reference == sorted(reference, key=cost.microseconds)
    assert own == sorted(own, key=cost.microseconds) or own[0].config == reference[0].config


@pytest.mark.parametrize("sm_count", [132, 114, 78])
@pytest.mark.parametrize("shape", [(3000, 5000, 2048), (1100, 2800, 4096), (256, 256, 65536)])
def test_the_default_fills_the_device(shape, sm_count):
    plan = default_plan(problem(*shape), dataclasses.replace(H100, sm_count=sm_count))
    assert plan.tiles * plan.cluster_size / (plan.waves * sm_count) > 0.75


def test_few_rows_read_the_weights_once():
    assert all(default_plan(problem(m, 28672, 4096)).tile_rows == 1 for m in (1, 32, 100))


def test_one_row_of_tiles_has_a_shorter_ring_where_memory_bounds_it():
    def stages(n, device):
        return Plan(problem(128, n, 4096), MatmulConfig(), device).stages

    assert stages(14336, H100) < stages(14336, H200)
    assert stages(4096, H100) == stages(4096, H200)  # L2 holds it.


def test_the_default_fits_a_device_with_less_shared_memory():
    plan = default_plan(
        problem(4096, 4096, 4096), dataclasses.replace(H100, shared_memory_per_block=100 << 10)
    )
    assert plan.shared_memory_bytes <= 100 << 10


@pytest.mark.parametrize(("rows", "columns", "band"), [(3, 7, 2), (4, 8, 4), (5, 3, 9), (1, 5, 3)])
def test_bands_visit_every_tile_once(rows, columns, band):
    row, column = banded_position(jnp.arange(rows * columns), rows, columns, band)
    assert sorted((row * columns + column).tolist()) == list(range(rows * columns))
