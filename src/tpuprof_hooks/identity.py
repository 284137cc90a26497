"""Which process of which job this is. Nothing here starts a backend or waits for another host."""

import contextlib
import json
import os
import re
import secrets
import socket
import sys
import time
from dataclasses import dataclass
from typing import Any

_LAUNCHERS = (
    ("JAX_PROCESS_ID", "JAX_NUM_PROCESSES"),
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("TPU_WORKER_ID", ""),
    ("JOB_COMPLETION_INDEX", ""),
)
_JOB_KEY = "tpuprof_hooks/job"
_KEY_TIMEOUT_MS = 2000


@dataclass(frozen=True)
class Identity:
    rank: int = 0
    # None when a launcher gives the rank alone.
    process_count: int | None = 1

    @property
    def is_alone(self) -> bool:
        return self.process_count == 1

    @property
    def host(self) -> str:
        """Unique in the job, even when its processes share a machine."""
        name = re.sub(r"[^\w-]", "_", socket.gethostname().partition(".")[0]) or "host"
        return name if self.is_alone else f"{name}-rank{self.rank}"


def current() -> Identity:
    """Ask again for each use: the job may join its cluster after we were constructed."""
    for find in (_from_jax, _from_tf_config, _from_launcher):
        with contextlib.suppress(Exception):
            if found := find():
                return found
    return Identity()


def fresh_name() -> str:
    """A name that sorts by time, as XProf's run list does, and that no other process has."""
    return f"{time.strftime('%Y_%m_%d_%H_%M_%S')}_{secrets.token_hex(2)}"


def job_name() -> str | None:
    """A name that all processes of this run of the job share, if there can be one.

    JAX's own key-value store keeps the first name that any process offers. It is gone when the
    job restarts, and setting a key waits for nobody.
    """
    with contextlib.suppress(Exception):
        client = _jax_state().client
        with contextlib.suppress(Exception):
            client.key_value_set(_JOB_KEY, fresh_name())
        return str(client.blocking_key_value_get(_JOB_KEY, _KEY_TIMEOUT_MS))
    env = os.environ
    if job := env.get("SLURM_JOB_ID"):
        name = f"job{job}.{env.get('SLURM_STEP_ID', 0)}.{env.get('SLURM_RESTART_COUNT', 0)}"
        return re.sub(r"[^\w.]", "_", name)
    return None


def _jax_state() -> Any:
    return sys.modules["jax._src.distributed"].global_state


def _from_jax() -> Identity | None:
    state = _jax_state()
    if state.client is not None:
        return Identity(state.process_id, state.num_processes)
    # A TPU pod knows its processes without jax.distributed.
    bridge = sys.modules["jax._src.xla_bridge"]
    if bridge._backends and (backend := bridge._default_backend).platform == "tpu":
        count = 1 + max(device.process_index for device in backend.devices())
        return Identity(backend.process_index(), count)
    return None


def _from_tf_config() -> Identity | None:
    config = json.loads(os.environ["TF_CONFIG"])
    cluster = config["cluster"]
    roles = [role for role in ("chief", "master", "worker") if role in cluster]
    tasks = [(role, index) for role in roles for index in range(len(cluster[role]))]
    return Identity(tasks.index((config["task"]["type"], int(config["task"]["index"]))), len(tasks))


def _from_launcher() -> Identity | None:
    for rank, size in _LAUNCHERS:
        if os.environ.get(rank, "").isdecimal():
            count = os.environ.get(size, "")
            return Identity(int(os.environ[rank]), int(count) if count.isdecimal() else None)
    return None
