"""Summaries of a synchronous job, made from how long each host works in each step."""

import numpy as np

from tpuprof_hooks.summary import Device, Finding, Source, Step, StepTime, Summary

LOADER = Source("/project/data.py", 41, "read_batch")
FIRST_STEP = 100


def synchronous_job(device_s, input_s=0.0, transfer_s=0.002):
    """`device_s` and `input_s` have a row for each host and a column for each step.

    A step ends `transfer_s` after its slowest host is ready. The others wait in the collective.
    """
    device_s = np.asarray(device_s, float)
    input_s = np.broadcast_to(input_s, device_s.shape)
    durations = ((device_s + input_s).max(axis=0) + transfer_s).tolist()
    return [
        _host(rank, len(device_s), durations, device.tolist(), loading.tolist())
        for rank, (device, loading) in enumerate(zip(device_s, input_s, strict=True))
    ]


def _host(rank, count, durations, device_s, input_s):
    steps = tuple(
        Step(number, None, whole, device, whole - device - loading, loading, 0.0, 0.0, 0.0)
        for number, (whole, device, loading) in enumerate(
            zip(durations, device_s, input_s, strict=True), FIRST_STEP
        )
    )
    findings = ()
    if sum(input_s) > 0.1 * sum(device_s):
        message = "Waiting for read_batch."
        findings = (
            Finding("input_bound", "warning", message, "Prefetch.", (), sum(input_s), LOADER),
        )
    return Summary(
        session_id="job",
        host=f"machine-rank{rank}",
        rank=rank,
        process_count=count,
        trigger="schedule",
        steps=steps,
        step_time_s=StepTime(
            sum(durations) / len(steps), float(np.median(durations)), max(durations)
        ),
        devices=(Device("TPU:0", "TPU v5 lite", sum(device_s), 0.0),),
        findings=findings,
    )
