import json
import os
import shutil
import uuid
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import tpuprof_hooks
from tpuprof_hooks._util.storage import Location
from tpuprof_hooks.errors import CaptureError

from support.hosts import synchronous_job
from support.training import numbers, train


@pytest.fixture
def memory():
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").makedirs(url)
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture(params=["local", "memory"])
def folder(request, tmp_path, memory):
    return Location.parse(memory if request.param == "memory" else tmp_path) / "folder"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").write_bytes(b"content")
    return tmp_path / "source"


@pytest.mark.parametrize("text", [r"C:\logs", "C:/logs", "c://logs", "logs", "run:1", "a/b::c"])
def test_these_are_paths(text):
    assert Location.parse(text).where == Path.cwd() / text


@pytest.mark.parametrize("start", ["file://", "file://localhost", "file:"])
def test_a_file_url_is_a_path(tmp_path, start):
    assert Location.parse(f"{start}{tmp_path}/logs").where == tmp_path / "logs"


@pytest.mark.parametrize("value", ["memory://a/b", "memory://a/b/", Path("memory://a/b")])
def test_a_url_stays_a_url_even_after_pathlib(value):
    assert Location.parse(value).where == "memory://a/b"


def test_the_root_of_a_file_system_stays_a_url():
    assert Location.parse("memory://").where == "memory://"


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (" ", "give a path or a URL"),
        (7, "give a path or a URL"),
        ("nowhere://logs", "fsspec knows no nowhere://"),
        ("simplecache::nowhere://logs", "fsspec knows no nowhere://"),
    ],
)
def test_what_is_no_location_is_refused(value, complaint):
    with pytest.raises(ValueError, match=complaint):
        Location.parse(value)


def test_trying_a_logdir_leaves_nothing_and_a_file_in_the_way_is_refused(source):
    assert Location.writable_logdir("new/logs").where == Path.cwd() / "new/logs"
    assert list(Path.cwd().iterdir()) == [source]
    with pytest.raises(ValueError, match="cannot write there"):
        Location.writable_logdir(source / "logs")


def test_a_file_is_put_listed_read_and_removed(folder, source):
    file = folder / "a" / "b"
    assert folder.names() == []
    file.put(source)
    assert (folder.names(), (folder / "a").names(), file.names()) == (["a"], ["b"], [])
    assert (file.is_file(), folder.is_file()) == (True, False)
    assert (file.read(), file.size()) == (b"content", 7)
    file.remove()
    assert not file.is_file()


def test_a_file_is_whole_or_absent(folder, source, monkeypatch):
    (folder / "old").put(source)
    seen_meanwhile = []

    def fill_up(write):
        write(b"con")
        seen_meanwhile.append((folder / "new").is_file())
        raise OSError("No space left on device")

    monkeypatch.setattr(shutil, "copyfile", lambda _, to: fill_up(to.write_bytes))
    monkeypatch.setattr(
        MemoryFileSystem, "put_file", lambda fs, _, to: fill_up(lambda b: fs.pipe_file(to, b))
    )
    for name in ("old", "new"):
        with pytest.raises(OSError, match="No space"):
            (folder / name).put(source)
    assert seen_meanwhile == [False, False]
    assert (folder.names(), (folder / "old").read()) == (["old"], b"content")


@pytest.mark.parametrize("scheme", ["memory", "file"])
def test_a_logdir_can_be_a_url(scheme, memory, tmp_path_factory):
    url = memory if scheme == "memory" else tmp_path_factory.mktemp("elsewhere").as_uri()
    profiler = train(4, steps=(1, 2), logdir=url, address=None)
    assert numbers(profiler) == [[1, 2]]
    assert tpuprof_hooks.summarize(url) == profiler.captures[0].summary
    assert list(Path.cwd().iterdir()) == []


def save(hosts, session="job"):
    folder = Path("logs/plugins/profile", session)
    folder.mkdir(parents=True)
    for host in hosts:
        (folder / f"{host.host}.summary.json").write_text(json.dumps(host.to_dict()))
    return folder


def test_a_damaged_host_is_named_and_the_rest_are_compared():
    hosts = synchronous_job([[0.1] * 5, [0.1] * 5, [0.2] * 5])
    folder = save(hosts)
    (folder / "machine-rank0.summary.json").write_text('{"format_version": 1, "ran')
    job = tpuprof_hooks.summarize("logs")
    assert job.hosts == tuple(hosts[1:])
    straggler, damaged, missing = job.findings
    assert straggler.rank == 2
    assert "machine-rank0.summary.json: it is cut short" in damaged.message
    assert missing.message == "There is no capture from rank 0."


def test_a_folder_of_damaged_hosts_is_an_error():
    for file in save(synchronous_job([[0.1]] * 2)).iterdir():
        file.write_text("[]")
    with pytest.raises(CaptureError, match="or a summary, or it is damaged"):
        tpuprof_hooks.summarize("logs")


def test_of_captures_saved_within_one_second_the_later_steps_are_the_latest():
    for session, step_s in (("steps9-9", 0.1), ("steps10-10", 0.2)):
        for file in save(synchronous_job([[step_s]] * 2), session).iterdir():
            os.utime(file, (1e9, 1e9))
    assert tpuprof_hooks.summarize("logs").hosts[0].steps[0].device_s == 0.2
