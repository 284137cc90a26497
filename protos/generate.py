"""Regenerate what is derived from protos/, or with --check fail if it has drifted."""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PROTOS = Path(__file__).resolve().parent
PACKAGE = Path("tpuprof_hooks/_wire")
TARGET = PROTOS.parent / "src" / PACKAGE
DERIVED = ("descriptors.binpb", "*_pb2.py", "*_pb2.pyi")

MODULE = '''"""Generated from {name} by protos/generate.py. Do not edit."""

from tpuprof_hooks._wire.pool import message_classes

globals().update(message_classes("{name}"))
'''


def generate(folder: Path) -> None:
    sources = sorted(path.relative_to(PROTOS) for path in (PROTOS / PACKAGE).glob("*.proto"))
    (folder / PACKAGE).mkdir(parents=True)
    plugin = Path(sysconfig.get_path("scripts")) / "protoc-gen-mypy"
    flags = [
        "-I.",
        f"--plugin=protoc-gen-mypy={plugin}",
        f"--mypy_out=quiet:{folder}",
        f"--descriptor_set_out={folder / PACKAGE / 'descriptors.binpb'}",
    ]
    command = [sys.executable, "-m", "grpc_tools.protoc", *flags, *map(str, sources)]
    subprocess.run(command, cwd=PROTOS, check=True)
    for source in sources:
        (folder / PACKAGE / f"{source.stem}_pb2.py").write_text(MODULE.format(name=source.name))


def derived_files(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for glob in DERIVED for path in folder.glob(glob)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder))
        fresh = derived_files(Path(folder) / PACKAGE)
    current = derived_files(TARGET)
    stale = sorted(name for name in fresh | current if fresh.get(name) != current.get(name))
    if check and stale:
        sys.exit(f"Out of date with protos/: {', '.join(stale)}. Run `make protos`.")
    for name in stale:
        if name in fresh:
            (TARGET / name).write_bytes(fresh[name])
        else:
            (TARGET / name).unlink()


if __name__ == "__main__":
    main()
