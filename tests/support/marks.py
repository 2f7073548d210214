import pytest


def with_slow(values, *slow):
    """The `values` as a test's parameters, with some of them marked."""
    assert all(value in values for value in slow), slow
    return [pytest.param(value, marks=pytest.mark.slow) if value in slow else value for value in values]
