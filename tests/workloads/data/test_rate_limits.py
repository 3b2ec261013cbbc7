"""The hub answers 429 until four minutes have passed, on a clock that only sleeping moves."""

import os
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from launcher.agent.causes import cause_of
from launcher.workloads.data import hub, rate_limits, transfer
from launcher.workloads.stage_run import WorkloadError
from tests.support.file_server import serve

HEADERS = {
    "the hub's": lambda left: {"RateLimit": f'"api";r=0;t={left}', "RateLimit-Policy": '"api";q=500;w=300'},
    "seconds": lambda left: {"Retry-After": str(left)},
    "date": lambda left: {"Retry-After": formatdate(time.time() + left, usegmt=True)},
}


@pytest.fixture
def slept(monkeypatch):
    sleeps = []
    for module in (rate_limits, transfer):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=sleeps.append, time=time.time))
    return sleeps


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serve(tmp_path / "hub") as files:
        files.put("datasets/team/data/a.txt", "words")
        monkeypatch.setenv("HF_ENDPOINT", files.url)
        monkeypatch.setenv("HF_TOKEN", "hf_reader0123456789")
        yield files


def limit(server, slept, seconds, form="the hub's"):
    server.limit = lambda: HEADERS[form](int(seconds - sum(slept))) if sum(slept) < seconds else None


@pytest.mark.parametrize("form", HEADERS)
def test_a_download_waits_as_long_as_it_is_told_and_is_no_hang(server, slept, form, tmp_path, monkeypatch):
    (beat := tmp_path / "beat").touch()
    os.utime(beat, (0, 0))
    monkeypatch.setenv("LAUNCHER_HEARTBEAT_FILE", str(beat))
    limit(server, slept, 240, form)
    assert transfer.RemoteFile(f"{server.url}/datasets/team/data/a.txt").read() == b"words"
    assert 240 <= sum(slept) < 245 and beat.stat().st_mtime > 0


def test_the_hubs_own_library_waits_too(server, slept):
    limit(server, slept, 240)
    assert [file.path for file in hub.list_files("team/data", "dataset", None)] == ["a.txt"]
    assert len(server.asked) == 2


def test_a_wait_of_a_day_is_not_sat_out(server, slept):
    limit(server, slept, 86400)
    for ask in (
        transfer.RemoteFile(f"{server.url}/a").read,
        lambda: hub.list_files("team/data", "dataset", None),
    ):
        with pytest.raises(WorkloadError) as refusal:
            ask()
        assert cause_of(str(refusal.value)).name == "rate_limited"
    assert sum(slept) < 60
