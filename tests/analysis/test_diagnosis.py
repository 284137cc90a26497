import pytest

from faults.jax_jobs import CASES
from support.diagnosis import check


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_faults_are_named_and_healthy_jobs_get_no_warning(case):
    check(case)
