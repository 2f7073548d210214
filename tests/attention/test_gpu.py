"""The kernels against the accuracy rule, forward and backward."""

import pytest

from tests.attention import cases

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", cases.COMMON)
def test_common(name):
    cases.check(cases.COMMON[name])


@pytest.mark.parametrize("name", cases.OPTIONS)
def test_option(name):
    cases.check(cases.OPTIONS[name])


@pytest.mark.parametrize("seed", range(16))
def test_random_combination(seed):
    cases.check(cases.random_case(seed))
