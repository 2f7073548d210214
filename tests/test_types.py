"""What a user's tools see of the package."""

import inspect
import pathlib
import tomllib
import typing

import pytest

import jax_cluster

FUNCTIONS = ["dot_product_attention", "decode_attention", "decode_step", "linear_cross_entropy"]


def test_the_version_is_the_projects():
    project = tomllib.loads((pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert jax_cluster.__version__ == project["version"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_overload_takes_every_argument(name):
    function = getattr(jax_cluster, name)
    overloads = typing.get_overloads(function)
    assert len(overloads) == 3
    for overload in overloads:
        *own, options = inspect.signature(overload).parameters.values()
        (keywords,) = typing.get_args(options.annotation)
        types = {x.name: x.annotation for x in own} | keywords.__annotations__ | {"return_residual": bool}
        assert types == {x.name: x.annotation for x in inspect.signature(function).parameters.values()}
