"""Files and programs from outside the tests."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
SHARED = ROOT.parent / "shared"


def shared_file(name):
    """A reference file that is kept beside the checkout, not in it."""
    if not (SHARED / name).exists():
        pytest.skip(f"the reference file {name} is not beside this checkout")
    return SHARED / name


def program(name):
    """A program that `make peers` installs. CI must have it; elsewhere the test skips."""
    found = shutil.which(name, path=f"{ROOT / '.peers' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    if found is None:
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report(f"{name} is not installed: run `make peers`")
    return found
