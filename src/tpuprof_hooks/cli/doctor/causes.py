"""Tells the cause of an error from its text."""

import re

from tpuprof_hooks.cli.doctor.model import REPORT_IT, Verdict, failed

NO_DEVICES = (
    "The framework could not start its devices.",
    "Check JAX_PLATFORMS and XLA_FLAGS, run `pip check`, "
    "and see that the plugin and the driver fit the framework.",
)
# A pattern, the cause and the advice. The first match wins.
_KNOWN = (
    (
        r"neither JAX nor TensorFlow",
        "There is no framework to try.",
        "Run: pip install 'tpuprof-hooks[jax]' (or [tensorflow]).",
    ),
    (
        r"No module named '(jax|tensorflow)'",
        "That framework is not installed.",
        "Install it, or choose the other one with --framework.",
    ),
    (
        r"TPU is already in use|libtpu.* (already in use|lockfile)|Device or resource busy"
        r"|busy or unavailable|DEVICE_UNAVAILABLE",
        "Another process is using the device.",
        "Let that job end or stop it, then run the doctor again. To find it, use nvidia-smi "
        "for a GPU, and `fuser -v /dev/accel* /dev/vfio/*` for a TPU.",
    ),
    (
        r"(?i:out.of.memory)|RESOURCE_EXHAUSTED|ResourceExhaustedError|MemoryError",
        "Memory ran out.",
        "Another process may hold it. Run the doctor again when no other job is running.",
    ),
    (
        r"No space left on device",
        "The temporary folder is full.",
        "Free some space, or point TMPDIR at another disk.",
    ),
    (r"Unable to initialize backend|Unknown flags? in XLA_FLAGS", *NO_DEVICES),
    (
        r"ImportError|ModuleNotFoundError",
        "A package does not import.",
        "Run `pip check`, and reinstall the package that is named here.",
    ),
)


def explain(error: str, problem: str, advice: str = REPORT_IT) -> Verdict:
    """A failure that quotes `error`. `problem` and `advice` are for an unknown cause."""
    known = ((cause, remedy) for pattern, cause, remedy in _KNOWN if re.search(pattern, error))
    problem, advice = next(known, (problem, advice))
    return failed(problem, f"{advice} Last message: {error}" if error else advice)


def last_message(log: str) -> str:
    """The last line that reads like an error, or else the last line."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"(?i:error|fatal)|^[EF]\d{4} |: [EF] ", line)]
    return (errors or lines or [""])[-1]
