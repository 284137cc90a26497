"""Damages captures at random, and reports any that the reader does not refuse or explain cleanly.

python benchmarks/fuzz.py SECONDS CAPTURE...
"""

import random
import resource
import sys
import time
import traceback
import warnings
from pathlib import Path

from tpuprof_hooks.analysis.explain import explain
from tpuprof_hooks.analysis.profile import read_profile
from tpuprof_hooks.analysis.xspace import parse_xspace
from tpuprof_hooks.errors import CaptureError
from tpuprof_hooks.report.html import page
from tpuprof_hooks.wire.xplane_pb2 import XEvent, XSpace

EXTREMES = [0, 1, -1, 2**31, 2**62, 2**63 - 1, -(2**63)]


def flip_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 3, 20])):
        data[random.randrange(len(data))] = random.randrange(256)
    return bytes(data)


def bend_values(data, random):
    """Still well-formed, so that the damage gets past the parser."""
    space = XSpace.FromString(data)
    lines = [line for plane in space.planes for line in plane.lines if line.events]
    for _ in range(random.choice([1, 5, 100])):
        line = random.choice(lines)
        index = random.randrange(len(line.events))
        event = XEvent.FromString(line.events[index])
        value = random.choice([*EXTREMES, random.randrange(10 ** random.randrange(1, 14))])
        if event.stats and random.random() < 0.5:
            random.choice(event.stats).int64_value = value
        elif random.random() < 0.02:
            line.timestamp_ns = value
        else:
            setattr(event, random.choice(["metadata_id", "offset_ps", "duration_ps"]), value)
        line.events[index] = event.SerializeToString()
    if random.random() < 0.2:
        line = random.choice(lines)
        del line.events[random.randrange(len(line.events)) :]
    return space.SerializeToString()


def outcome(data, seed):
    """Whether a damaged copy is explained or refused. Anything else raises."""
    generator = random.Random(seed)
    damaged = generator.choice([flip_bytes, bend_values])(data, generator)
    try:
        page(explain(read_profile(parse_xspace(damaged))))
    except CaptureError:
        return "refused"
    return "explained"


def main(seconds, *paths):
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    warnings.simplefilter("error")
    captures = {path: Path(path).read_bytes() for path in paths}
    end, seed, slowest, seen = time.monotonic() + float(seconds), 0, 0.0, set()
    while time.monotonic() < end:
        seed += 1
        for path, data in captures.items():
            began = time.monotonic()
            try:
                outcome(data, seed)
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                if (key := (place.filename, place.lineno)) not in seen:
                    seen.add(key)
                    print(f"{path}, seed {seed}: {error!r} at {place.filename}:{place.lineno}")
            slowest = max(slowest, time.monotonic() - began)
    print(f"{seed * len(captures)} inputs, {len(seen)} faults, the slowest took {slowest:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
