"""Files and programs from outside the tests."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
SHARED = Path(os.environ.get("REFERENCE_FILES") or ROOT.parent / "shared").resolve()


def shared_file(name):
    """A file that is not ours to keep in the checkout. tests/data/README.md lists them."""
    if not (SHARED / name).exists():
        pytest.skip(f"the reference file {name} is not in {SHARED}")
    return SHARED / name


def program(name):
    """A program that `make peers` installs. CI must have it; elsewhere the test skips."""
    found = shutil.which(name, path=f"{ROOT / '.peers' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    if found is None:
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report(f"{name} is not installed: run `make peers`")
    return found
