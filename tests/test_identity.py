import json
import socket
import sys
import time
from types import SimpleNamespace

import pytest

from tpuprof_hooks._probes import identity
from tpuprof_hooks._probes.identity import Identity


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    monkeypatch.setattr(identity, "os", SimpleNamespace(environ={}))
    monkeypatch.setattr(identity, "_job_name", None)


def under(**variables):
    identity.os.environ.update(variables)
    return identity.current()


def tf_config(role, index):
    cluster = {"worker": ["a:1", "b:1"], "chief": ["c:1"], "ps": ["d:1"]}
    return json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})


@pytest.mark.parametrize(
    ("variables", "rank", "count"),
    [
        ({}, 0, 1),
        ({"JAX_PROCESS_ID": "3", "JAX_NUM_PROCESSES": "4"}, 3, 4),
        ({"RANK": "3", "WORLD_SIZE": "4"}, 3, 4),
        ({"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}, 3, 4),
        ({"PMI_RANK": "3", "PMI_SIZE": "4"}, 3, 4),
        ({"SLURM_PROCID": "3", "SLURM_NTASKS": "4"}, 3, 4),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "1"}, 0, 1),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_STEP_ID": "0"}, 0, 4),
        # sbatch without srun
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, 0, 1),
        ({"TPU_WORKER_ID": "3"}, 3, None),
        ({"JOB_COMPLETION_INDEX": "0"}, 0, None),
        # Slurm started one launcher per machine, and that launcher started the processes.
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "RANK": "9", "WORLD_SIZE": "16"}, 9, 16),
        ({"RANK": "3", "WORLD_SIZE": "1"}, 3, None),
        ({"RANK": "3", "WORLD_SIZE": "many"}, 3, None),
        ({"RANK": "-1"}, 0, 1),
        ({"RANK": "", "PMI_RANK": "1", "PMI_SIZE": "2"}, 1, 2),
        ({"TF_CONFIG": tf_config("chief", 0)}, 0, 3),
        ({"TF_CONFIG": tf_config("worker", 1), "RANK": "7"}, 2, 3),
        ({"TF_CONFIG": tf_config("worker", "0")}, 1, 3),
        ({"TF_CONFIG": tf_config("evaluator", 0)}, 0, 1),
        ({"TF_CONFIG": "{}"}, 0, 1),
        ({"TF_CONFIG": "{not json", "RANK": "1", "WORLD_SIZE": "2"}, 1, 2),
    ],
)
def test_the_rank_comes_from_the_launcher(variables, rank, count):
    assert under(**variables) == Identity(rank, count)


class Store:
    def __init__(self):
        self.values = {}

    def key_value_set(self, key, value):
        if self.values.setdefault(key, value) is not value:
            raise RuntimeError("ALREADY_EXISTS")

    def blocking_key_value_get(self, key, timeout_ms):
        return self.values[key]


@pytest.fixture
def cluster(monkeypatch):
    state = SimpleNamespace(client=Store(), process_id=2, num_processes=4)
    monkeypatch.setitem(sys.modules, "jax._src.distributed", SimpleNamespace(global_state=state))
    return state


def test_jax_knows_better_than_the_launcher(cluster):
    assert under(RANK="0", WORLD_SIZE="2") == Identity(2, 4)


def test_a_running_backend_knows_better_than_initialize(cluster, monkeypatch):
    devices = [SimpleNamespace(process_index=index) for index in range(4)]
    backend = SimpleNamespace(platform="tpu", process_index=lambda: 3, devices=lambda: devices)
    bridge = SimpleNamespace(_backends={"tpu": backend}, _default_backend=backend)
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", bridge)
    assert identity.current() == Identity(3, 4)


def test_the_first_offer_wins(cluster):
    assert [identity.agree("key", offer) for offer in ("a", "b")] == ["a", "a"]


def test_the_rank_and_the_name_outlast_the_cluster(cluster):
    name = identity.job_name()
    cluster.client = None
    assert name is not None
    assert (identity.current(), identity.job_name()) == (Identity(2, 4), name)


def test_a_restart_has_a_new_name(cluster):
    name = identity.job_name()
    assert identity.job_name() == name
    cluster.client = Store()
    assert identity.job_name() != name


def test_there_is_no_name_without_a_store():
    assert identity.job_name() is None


@pytest.mark.parametrize(
    ("machine", "me", "host"),
    [
        ("node7.cluster.example", Identity(), "node7"),
        ("node7", Identity(0, 2), "node7-rank0"),
        ("node7", Identity(5, None), "node7-rank5"),
        ("a b/c:d", Identity(), "a_b_c_d"),
        ("", Identity(), "host"),
    ],
)
def test_host_names_are_unique_and_fit_in_a_file_name(monkeypatch, machine, me, host):
    monkeypatch.setattr(socket, "gethostname", lambda: machine)
    assert me.host == host


def test_fresh_names_sort_by_time_within_a_second(monkeypatch):
    moments = iter(range(1_700_000_000 * 10**9, 1_700_000_002 * 10**9, 50_000_000))
    clock = SimpleNamespace(
        time_ns=moments.__next__, strftime=time.strftime, localtime=time.localtime
    )
    monkeypatch.setattr(identity, "time", clock)
    names = [identity.fresh_name() for _ in range(40)]
    assert names == sorted(set(names))
