"""Stores Observations in a capture, as a plane without lines, which other viewers pass over."""

import json

from tpuprof_hooks._model.observations import Observations
from tpuprof_hooks._util.records import from_plain, to_plain
from tpuprof_hooks._wire.xplane_pb2 import XSpace
from tpuprof_hooks.errors import CaptureError
from tpuprof_hooks.summary import FORMAT_VERSION

PLANE = "tpuprof"


def encode(observations: Observations) -> bytes:
    """Bytes to append to a serialised XSpace: protobuf reads two messages in a row as one."""
    space = XSpace()
    plane = space.planes.add(name=PLANE)
    plane.stat_metadata[1].id = 1
    plane.stat_metadata[1].name = "observations"
    plane.stats.add(metadata_id=1, str_value=json.dumps(to_plain(observations)))
    return space.SerializeToString()


def decode(space: XSpace) -> Observations | None:
    """The observations in a capture, or None if another tool made it."""
    planes = [plane for plane in space.planes if plane.name == PLANE and plane.stats]
    if not planes:
        return None
    try:
        stored = json.loads(planes[-1].stats[0].str_value)
        version = stored["format_version"]
        if version <= FORMAT_VERSION:
            return from_plain(Observations, stored)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CaptureError("its host observations are damaged") from error
    raise CaptureError(f"it has format version {version}; upgrade tpuprof-hooks to read it")
