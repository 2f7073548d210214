"""The script that fits the cost model, on timings that a model with other constants made up."""

import dataclasses

import jax
import numpy as np
import pytest

from benchmarks import fit_matmul_cost as script
from jax_cluster._ops.matmul.kernel import call, cost
from jax_cluster._ops.matmul.kernel.plan import Plan
from jax_cluster._ops.matmul.kernel.rates import H100_RATES
from jax_cluster._runtime import hardware

TRUE = dataclasses.replace(H100_RATES, launch_us=4.0, distinct_row=7.0, memory_bytes_per_us=2e6)


@pytest.fixture
def timings(tmp_path, monkeypatch):
    """A file of 24 products, measured with 1% of noise on a make-believe GPU."""
    rng = np.random.default_rng(0)

    def microseconds(plans, rounds):
        return {name: cost.microseconds(plan, TRUE) * rng.normal(1, 0.01) for name, plan in plans.items()}

    monkeypatch.setattr(hardware, "target_device", lambda: hardware.H100)
    monkeypatch.setattr(script.Product, "operands", lambda _: [])
    monkeypatch.setattr(script.Product, "function", lambda x, config: Plan(x.problem, config, hardware.H100))
    monkeypatch.setattr(script.timer, "compiled", lambda plan: plan)
    monkeypatch.setattr(script.timer, "microseconds", microseconds)
    file = tmp_path / "timings.jsonl"
    file.write_text("".join(script.measure(script.random_product(seed), 6) + "\n" for seed in range(24)))
    return file


def test_the_fit_finds_the_constants_and_chooses_better(timings, capsys):
    script.main(["fit", str(timings)])
    constants, table = capsys.readouterr().out.split("\n\n")
    fitted = {line.split(":")[0].strip(): float(line.split()[3]) for line in constants.splitlines()}
    assert fitted.keys() == dataclasses.asdict(TRUE).keys()
    for name in ("launch_us", "distinct_row", "memory_bytes_per_us"):
        assert fitted[name] == pytest.approx(getattr(TRUE, name), rel=0.15), name
    today, new, today_held_out, new_held_out = (
        [float(x.rstrip("%")) for x in line.split()[-3:]] for line in table.splitlines()[1:5]
    )
    assert new[0] < 1.5 and new_held_out[0] < 5 and min(today[0], today_held_out[0]) > 10
    assert new[1] < today[1]


@pytest.mark.parametrize("kind", dict.fromkeys(script.KINDS))
def test_a_product_is_modelled_as_the_kernel_sees_it(kind, monkeypatch):
    class Planned(Exception):
        pass

    def plan_for(problem, options):
        raise Planned(problem, options.config)

    monkeypatch.setattr(call, "plan_for", plan_for)
    product = script.Product(kind, 64, 272, 144)
    (config,) = script.configs_to_time(product, hardware.H100, 1)
    with pytest.raises(Planned) as planned:
        jax.eval_shape(product.function(config), *product.operands())
    assert planned.value.args == (product.problem, config)


@pytest.mark.parametrize("content", [None, "", "{"])
def test_a_bad_file_is_named(tmp_path, capsys, content):
    file = tmp_path / "timings.jsonl"
    if content is not None:
        file.write_text(content)
    with pytest.raises(SystemExit):
        script.main(["fit", str(file)])
    assert str(file) in capsys.readouterr().err
