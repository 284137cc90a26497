"""Lets `tpuprof status` find this user's jobs: each server leaves its address in a folder."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path


def _folder() -> Path:
    """Raises OSError unless the folder is this user's alone."""
    user = os.getuid() if hasattr(os, "getuid") else None
    folder = Path(tempfile.gettempdir()) / f"tpuprof-jobs-{user}"
    folder.mkdir(mode=0o700, exist_ok=True)
    info = folder.lstat()
    if user is not None and (info.st_uid != user or info.st_mode != stat.S_IFDIR | 0o700):
        raise PermissionError(f"{folder} is not private")
    return folder


def register(address: str) -> Path:
    path = _folder() / f"{os.getpid()}-{address.rpartition(':')[2]}"
    path.write_text(address)
    return path


def addresses() -> list[str]:
    """The servers whose processes are alive. Entries that killed jobs left are removed."""
    found = []
    with contextlib.suppress(OSError):
        for path in sorted(_folder().iterdir()):
            with contextlib.suppress(OSError, ValueError):
                if _is_alive(int(path.name.partition("-")[0])):
                    found.append(path.read_text())
                else:
                    path.unlink()
    return list(filter(None, found))


def _is_alive(pid: int) -> bool:
    try:
        if os.name == "posix":
            os.kill(pid, 0)
    except OSError:
        return False
    return True
