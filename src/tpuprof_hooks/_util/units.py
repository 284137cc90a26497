"""Figures as text."""

from collections.abc import Sequence


def duration(seconds: float) -> str:
    """Three significant digits in a fitting unit: 41.2 ms, 850 µs, 1.25 s."""
    if seconds == 0:
        return "0 ms"
    size = abs(seconds)
    if size >= 999.5:
        return f"{seconds:,.0f} s"
    if size >= 0.9995:
        return f"{seconds:.3g} s"
    if size >= 0.0009995:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def size(count: float) -> str:
    """A number of bytes: 12 kB, 3.4 MB, 1.2 GB."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * factor:
            return f"{count / factor:.3g} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def numbered(noun: str, numbers: Sequence[int], most: int = 6) -> str:
    """Numbers as runs: "step 4", "steps 4-7, 9"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:most]]
    more = ", ..." if len(runs) > most else ""
    return f"{noun if len(numbers) == 1 else noun + 's'} {', '.join(parts)}{more}"


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a terminal shows it and obeys nothing."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
