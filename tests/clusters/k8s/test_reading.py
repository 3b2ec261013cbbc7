"""`logs` and `fetch` on real pods, with long logs, awkward outputs and a connection that fails."""

import os
import socket

import pytest

from launcher.cli.main import main
from launcher.clusters.k8s.api import Api
from launcher.clusters.k8s.cluster import KubernetesCluster, _site
from launcher.runs.run import Run
from launcher.verbs.logs import LogReader
from tests.support.kubernetes import ended, submit
from tests.support.waiting import until
from validations.errors import ClusterError

pytestmark = pytest.mark.cluster

LINES, GAP = 300_000, "lines may be missing here"
TALKS = f"""
import os, sys, time
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.1)
print("ready", flush=True)
wait_for("/tmp/talk")
sys.stdout.writelines(f"line {{n}} {{'.' * 40}}\\n" for n in range({LINES}))
sys.stdout.flush()
wait_for("/tmp/end")
print("the end")
"""
MAKES_ALL_SORTS = """
import os, random
os.chdir(os.environ["LAUNCHER_OUTPUT_DIR"])
for folder in ("tiny", "../checkpoints/best"):
    os.makedirs(folder)
for name in (*(f"tiny/{n}" for n in range(500)), b"caf\\xe9", "../checkpoints/best/weights", "../samples.jsonl"):
    open(name, "w").write("{}")
open("large", "wb").write(random.randbytes(24 << 20))
for name, target in {"best": "../checkpoints/best", "first": "tiny/0", "dangling": b"n\\xe9ant"}.items():
    os.symlink(target, name)
"""


@pytest.fixture(scope="module")
def runs(k8s, write):
    one = "training_cfg.run.nodes=1"
    return {
        "talks": submit(write(TALKS, one, site=k8s.overrides(volume=False))),
        "makes": submit(write(MAKES_ALL_SORTS, one)),
    }


def test_a_long_log_without_a_volume_is_followed_through_an_outage_and_any_gap_is_named(
    k8s, runs, monkeypatch, capsys
):
    run, logs = runs["talks"], KubernetesCluster.logs
    left_behind = LogReader(Run.open(run), ["training"])
    until(lambda: "ready" in list(left_behind.new_lines()))
    pod = k8s.objects(run, "pods")[0]["metadata"]["name"]
    k8s.kubectl("exec", pod, "--", "touch", "/tmp/talk")
    until(lambda: not k8s.kubectl("logs", pod, "--limit-bytes=200").count("ready"), what="the log's rotation")
    calls = []

    def unreliably(cluster, *arguments):
        calls.append(arguments)
        with monkeypatch.context() as patch, socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            if len(calls) in (2, 3):
                patch.setattr(Api, "retry_pauses", ())
                patch.setattr(
                    _site(run).api._configuration, "host", f"https://127.0.0.1:{deaf.getsockname()[1]}"
                )
            chunk = logs(cluster, *arguments)
        if f"line {LINES - 1} " in chunk.text:
            k8s.kubectl("exec", pod, "--", "touch", "/tmp/end", check=False)
        return chunk

    with monkeypatch.context() as patch:
        patch.setattr(KubernetesCluster, "logs", unreliably)
        assert main(["logs", str(run), "-f"]) == 0
    printed = capsys.readouterr()
    lines = [line for line in printed.out.splitlines() if GAP not in line]
    assert [int(line.split()[1]) for line in lines if line.startswith("line ")] == list(range(LINES))
    assert lines[-2:] == ["the end", "[launcher] training succeeded"]
    assert printed.err.count("keeps trying") == 1

    until(lambda: k8s.objects(run, "pods")[0]["status"]["phase"] == "Succeeded")
    for reader in (left_behind, LogReader(Run.open(run), ["training"])):
        first, *_, last = reader.new_lines()
        assert (GAP in first, last) == (True, "[launcher] training succeeded")


def test_fetch_brings_or_names_everything_in_one_stream_that_goes_on_after_a_cut(
    k8s, runs, monkeypatch, capsys
):
    run, execute, streams = runs["makes"], Api.execute, []
    assert ended(run)["training"].state == "succeeded"

    def cut_once(api, pod, command, stdin=b""):
        streams.extend([0] if "send" in command else [])
        for data in execute(api, pod, command, stdin):
            yield data
            if "send" in command:
                streams[-1] += len(data)
                if len(streams) == 1 and streams[0] > 16 << 20:
                    raise ClusterError("the connection was lost")

    monkeypatch.setattr(Api, "execute", cut_once)
    assert main(["fetch", str(run)]) == 0
    here, there = run / "training/output", k8s.volume / "results" / run.name / "training/output"
    assert (here / "large").read_bytes() == (there / "large").read_bytes()
    assert len(streams) == 2 and streams[1] < 10 << 20
    for name in ("best/weights", "first", "tiny/499", os.fsdecode(b"caf\xe9"), "../samples.jsonl"):
        assert (here / name).read_text() == "{}"
    assert "training/output/dangling was not fetched: a link to n" in capsys.readouterr().err
