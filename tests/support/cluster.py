"""Runs the processes of a distributed job on this machine, over loopback."""

import contextlib
import fcntl
import ipaddress
import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import environment, free_port

_PRIVATE_NETWORK = ("unshare", "--user", "--map-root-user", "--net")


def require_loopback_hostname():
    """Gloo listens on the address that the machine's name resolves to."""
    try:
        found = {info[4][0] for info in socket.getaddrinfo(socket.gethostname(), None)}
    except OSError:
        pytest.skip("this machine's name does not resolve, and gloo needs it to")
    if not all(ipaddress.ip_address(address).is_loopback for address in found):
        pytest.skip("this machine's name is not a loopback address, and gloo would listen on it")


def private_network():
    """The start of a command that has a network of its own, with nothing but loopback in it."""
    works = shutil.which("unshare") and not subprocess.call(
        [*_PRIVATE_NETWORK, "true"], stderr=subprocess.DEVNULL
    )
    if not works:
        pytest.skip("TensorFlow listens on every interface, and there is no network namespace")
    return _PRIVATE_NETWORK


def switch_loopback_on():
    """In a new network namespace it is down."""
    set_flags, up = 0x8914, 0x1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


@contextlib.contextmanager
def two_hosts(folder, *arguments, **env):
    """Start Python twice in `folder`. Yields a function that waits, and gives each one's output."""
    require_loopback_hostname()
    env = environment(JAX_PLATFORMS="cpu", COORDINATOR=f"127.0.0.1:{free_port()}", **env)
    logs = [Path(folder, f"rank{rank}.log") for rank in range(2)]
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, log in enumerate(logs):
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=folder,
                env=env | {"THIS_HOST": str(rank)},
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)

        def finish():
            codes = [process.wait(240) for process in processes]
            outputs = [log.read_text() for log in logs]
            assert codes == [0, 0], "\n".join(output[-3000:] for output in outputs)
            return outputs

        yield finish


def join():
    """What each process of `two_hosts` calls."""
    import jax

    address = os.environ["COORDINATOR"]
    jax.distributed.initialize(
        address,
        2,
        int(os.environ["THIS_HOST"]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
