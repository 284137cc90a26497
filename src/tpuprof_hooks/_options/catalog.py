"""The tools that can be asked for, their formats, and the names of their results."""

import importlib.util
import re

from tpuprof_hooks._options.parsing import suggestion

XPLANE = "xplane.pb"
SUMMARY = "summary"
SUMMARY_FILE = "summary.json"
INSTALL_XPROF = "pip install 'tpuprof-hooks[xprof]'"

# Each tool's formats, with its default first. "raw" is a tool's own encoding.
OWN_TOOLS = {
    XPLANE: ("proto", "raw"),
    SUMMARY: ("json", "raw"),
    "op_profile": ("json", "proto", "raw"),
    "trace_viewer": ("json", "proto", "raw"),
}
# Our name for each of xprof's tools, and its own.
XPROF_TOOLS = {
    "input_pipeline": "input_pipeline_analyzer",
    "input_pipeline_analyzer": "input_pipeline_analyzer",
    "tensorflow_stats": "framework_op_stats",
} | {
    name: name
    for name in (
        "framework_op_stats",
        "hlo_stats",
        "inference_profile",
        "kernel_stats",
        "memory_profile",
        "memory_viewer",
        "overview_page",
        "pod_viewer",
        "roofline_model",
    )
}
ALL_TOOLS = OWN_TOOLS | dict.fromkeys(XPROF_TOOLS, ("json", "raw"))


def known(name: object) -> str:
    """A tool's name as typed, or ValueError with the likely spelling."""
    tool = str(name).strip().lower()
    if tool not in ALL_TOOLS:
        raise ValueError(f"there is no tool {name!r}. {suggestion(tool, ALL_TOOLS)}")
    return tool


def has_xprof() -> bool:
    return importlib.util.find_spec("xprof") is not None


def formats(tool: str, asked: str) -> list[str]:
    """The formats in an `output_formats` field, each "json" or "proto"."""
    offered = ALL_TOOLS[tool]
    names = [name for name in re.split(r"[\s,]+", asked.lower()) if name] or [offered[0]]
    for name in names:
        if name not in offered:
            raise ValueError(f"{tool} has no format {name!r}. Choose from: {', '.join(offered)}.")
    raw = "proto" if "proto" in offered else "json"
    return list(dict.fromkeys(raw if name == "raw" else name for name in names))


def result_name(tool: str, output_format: str) -> str:
    if tool == XPLANE:
        return XPLANE
    return f"{tool.removesuffix('_analyzer')}.{'pb' if output_format == 'proto' else 'json'}"
