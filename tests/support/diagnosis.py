"""Runs the jobs of benchmarks/faults whose diagnosis a busy machine cannot change."""

import random


def check_fault_is_named(cases, name):
    """A busy machine can add warnings and change their order, so neither is checked."""
    (case,) = [case for case in cases if case.name == name]
    (capture,) = case.run(random.Random(0), address=None)
    ((kind, place),) = case.faults
    findings = capture.summary.findings
    assert any(f.kind == kind and place in f"{f.message} {f.source}" for f in findings), findings
