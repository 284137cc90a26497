"""Where captures go: a local folder or an fsspec URL. A file there is whole or absent."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROFILE_FOLDER = ("plugins", "profile")

# A scheme has two letters or more, so C:\logs is a path. pathlib makes gs:/x of gs://x.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)(://|::)")
_FLATTENED_URL = re.compile(r"(gs|gcs|s3|az|abfs|hdfs):/(?!/)")
_DRIVERS = {"gs": "gcsfs", "gcs": "gcsfs", "s3": "s3fs", "az": "adlfs", "abfs": "adlfs"}


@dataclass(frozen=True)
class Location:
    """A file or a folder. `where` is an absolute Path, or a URL."""

    where: Path | str

    @staticmethod
    def parse(value: Any) -> "Location":
        """Raises ValueError, with the remedy, if a URL's driver is missing. Opens nothing."""
        if not isinstance(value, str | os.PathLike) or not (text := os.fsdecode(value).strip()):
            raise ValueError("give a path or a URL")
        text = re.sub("^file://", "", text)
        if _FLATTENED_URL.match(text):
            text = text.replace(":/", "://", 1)
        if not (url := _URL.match(text)):
            return Location(Path(os.path.abspath(Path(text).expanduser())))  # noqa: PTH100
        import fsspec

        try:
            fsspec.get_filesystem_class(url[1])
        except ImportError as error:
            driver = _DRIVERS.get(url[1])
            raise ValueError(
                f"{url[1]}:// needs a driver: "
                + (f"pip install {driver}" if driver else str(error))
            ) from None
        except ValueError:
            raise ValueError(f"fsspec knows no {url[1]}://. Give a path, gs:// or s3://") from None
        return Location(text.rstrip("/"))

    @staticmethod
    def writable_logdir(value: Any) -> "Location":
        """Like `parse`, and tries a local folder out, leaving nothing behind."""
        logdir = Location.parse(value)
        if isinstance(folder := logdir.profiles.where, Path):
            try:
                existing = next(path for path in (folder, *folder.parents) if path.exists())
                tempfile.TemporaryFile(dir=existing).close()
            except OSError as error:
                reason = error.strerror
                raise ValueError(f"cannot write there ({reason}). Choose another folder") from None
        return logdir

    def __str__(self) -> str:
        return str(self.where)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.where / name if isinstance(self.where, Path) else f"{self}/{name}")

    @property
    def name(self) -> str:
        return self.where.name if isinstance(self.where, Path) else self.where.rpartition("/")[2]

    @property
    def profiles(self) -> "Location":
        """Where XProf looks for sessions in this logdir."""
        return self / PROFILE_FOLDER[0] / PROFILE_FOLDER[1]

    def is_file(self) -> bool:
        if isinstance(self.where, Path):
            return self.where.is_file()
        system, path = self._remote()
        return bool(system.isfile(path))

    def names(self) -> list[str]:
        """What is in this folder; nothing, if there is no such folder."""
        try:
            if isinstance(self.where, Path):
                return sorted(path.name for path in self.where.iterdir())
            system, path = self._remote()
            entries = system.ls(path, detail=False)
            return sorted(entry.rstrip("/").rpartition("/")[2] for entry in entries)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def modified(self) -> float:
        if isinstance(self.where, Path):
            return self.where.stat().st_mtime
        system, path = self._remote()
        return float(system.modified(path).timestamp())

    def size(self) -> int:
        if isinstance(self.where, Path):
            return self.where.stat().st_size
        system, path = self._remote()
        return int(system.size(path))

    def read(self) -> bytes:
        if isinstance(self.where, Path):
            return self.where.read_bytes()
        system, path = self._remote()
        return bytes(system.cat_file(path))

    def put(self, source: Path) -> None:
        """Copy a local file to this place, making its folders."""
        if not isinstance(self.where, Path):
            system, path = self._remote()
            # An object store shows an upload only when it is complete, and has no folders.
            if not any(name in _DRIVERS for name in _URL.findall(self.where)[0]):
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.put_file(str(source), path)
            return
        self.where.parent.mkdir(parents=True, exist_ok=True)
        partial = self.where.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            shutil.copyfile(source, partial)
            partial.replace(self.where)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def remove(self) -> None:
        """Remove this file, and its folder if that is then empty."""
        if isinstance(self.where, Path):
            self.where.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                self.where.parent.rmdir()
        else:
            system, path = self._remote()
            system.rm_file(path)

    def _remote(self) -> tuple[Any, str]:
        import fsspec

        system, path = fsspec.core.url_to_fs(self.where)
        system.invalidate_cache()  # Other hosts write to the same folders.
        return system, path
