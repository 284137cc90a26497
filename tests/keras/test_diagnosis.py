import dataclasses

import pytest

from faults.keras_jobs import CASES, ON_JAX
from support.diagnosis import check
from support.versions import KERAS_3_10

# Keras 3.10 on JAX waits for each step, and compiles again after an epoch's validation, with or
# without us. So there these jobs have other faults than were planted.
ON_KERAS_3_10 = {
    "loss_read_each_step": (("input_bound", "decode_batch"),),
    "loader_hidden_behind_device": (("input_bound", "decode_batch"),),
    "validation_between_epochs": (("recompilation", "train_step"),),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_faults_are_named_and_healthy_jobs_get_no_warning(case):
    if KERAS_3_10 and ON_JAX:
        case = dataclasses.replace(case, faults=ON_KERAS_3_10.get(case.name, case.faults))
    check(case)
