"""Finds time in which the devices wait for data, and the loader or stage that causes it."""

from collections.abc import Iterator

from tpuprof_hooks._analysis.findings.thresholds import Thresholds
from tpuprof_hooks._analysis.intervals import Intervals
from tpuprof_hooks._analysis.timeline import Timeline
from tpuprof_hooks.summary import Finding, Source

_ADVICE = "Prefetch batches in the background, or load them in parallel."
_STAGE_ADVICE = {
    "Map": "Give map() num_parallel_calls=tf.data.AUTOTUNE, and end the pipeline with prefetch().",
    "ParallelMap": "Make the mapped function cheaper, apply it after batch(), or cache() it.",
    "Generator": "A Python generator runs alone: speed it up, or interleave() several.",
    "Shuffle": "Use a smaller shuffle buffer, or shuffle before decoding.",
    "Interleave": "Give interleave() num_parallel_calls=tf.data.AUTOTUNE.",
    "TFRecord": "Read several files at once, with num_parallel_reads or interleave().",
}
_ANY_STAGE_ADVICE = "Run that stage in parallel or cache() it, and end with prefetch()."


def input_bound(thresholds: Thresholds) -> Iterator[Finding]:
    lost = thresholds.lost(thresholds.host.input)
    if not thresholds.matters(lost):
        return
    waits = thresholds.timeline.exposed(thresholds.host.input)
    source, is_loader = loader_source(thresholds.timeline, waits)
    what = f"waiting for {source}" if is_loader else "waiting for data"
    advice = _ADVICE
    if stage := _slow_stage(thresholds, waits):
        what += f" in the tf.data stage {stage}"
        kind = stage.removeprefix("Iterator::").rstrip("0123456789").removesuffix("V")
        advice = _STAGE_ADVICE.get(kind, _ANY_STAGE_ADVICE)
    if source and not is_loader:
        what += f" at {source}"
    yield thresholds.finding("input_bound", lost, what, advice, source)


def loader_source(timeline: Timeline, waits: Intervals) -> tuple[Source | None, bool]:
    """The best line to show, and whether it is the loader's own rather than the loop's."""
    seen = timeline.profile.observations
    if seen is None:
        return None, False
    places = [place for place in timeline.host.places_in(waits) if place.source]
    if places and not places[0].in_loop and not places[0].waits_for_thread:
        return places[0].source, True
    if loader := seen.samples.loader or seen.hints.loader:
        return loader, True
    return (places[0].source if places else None), False


def _slow_stage(thresholds: Thresholds, waits: Intervals) -> str | None:
    """The tf.data stage that spent the most of the waits on its own work, not on its inputs."""
    stages = thresholds.timeline.profile.host.dataset_stages()
    seen = thresholds.timeline.profile.observations
    if seen and seen.hints.loader and any(path.endswith("Generator") for path in stages):
        return None  # Keras built this pipeline around a loader written in Python.
    inputs: dict[str, list[Intervals]] = {}
    for path, time in stages.items():
        inputs.setdefault(path.rpartition("::")[0], []).append(time)
    own = {
        path: ((time & waits) - Intervals.union(inputs.get(path, ()))).seconds
        for path, time in stages.items()
    }
    slowest = max(own, key=own.__getitem__, default=None)
    if slowest is None or own[slowest] < 0.25 * waits.seconds:
        return None
    return "Iterator::" + slowest.rpartition("::")[2].partition("[")[0]
