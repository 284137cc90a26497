"""Each scenario in a JAX loop, in a process of its own."""

from pathlib import Path

import pytest

from support.processes import eventually
from support.survival.scenario import run, scenarios


def is_gone(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


@pytest.mark.parametrize("scenario", scenarios("loop"), ids=lambda scenario: scenario.name)
def test_the_job_keeps_its_loss_its_status_and_its_captures(scenario):
    scenario.check(run("loop", scenario)[scenario.name])
    for file in Path().rglob("worker.pid"):
        eventually(lambda pid=file.read_text(): is_gone(pid))  # noqa: B008
