"""How often `status` of a large sweep calls Kubernetes and Ray. Their answers are made up here."""

import json
from collections import Counter
from urllib.parse import unquote

import pytest

from launcher.bootstrap.ray.layout import BOARD
from launcher.clusters import listing
from launcher.clusters.k8s.api import Api
from launcher.clusters.k8s.names import Names
from launcher.clusters.k8s.settings import KubernetesSettings
from launcher.clusters.ray.dashboard import Dashboard
from tests.support.sweeps import states, written_sweep

pytestmark = pytest.mark.slow

EACH = 41
STATES = ("succeeded", "failed", "skipped", "running", "pending")


def large_sweep(launcher, *overrides):
    """Also the runs that count as submitted, each with its state. As many as one state has are left out."""
    points = f"training_cfg.script_args=range(0,{EACH * (len(STATES) + 1)})"
    sweep = written_sweep(launcher, *launcher.script(""), points, *overrides)
    return sweep, list(zip(sweep.runs, STATES * EACH, strict=False))


def mark_submitted(run, job_id):
    run.set_job_id("training", job_id)
    (run.folder / "submitted").touch()


def test_kubernetes_is_asked_for_lists_and_no_pod_is_made(launcher, monkeypatch):
    claim = "cluster.persistent_volume_claims=[{claimName: results, mountPath: /data}]"
    sweep, sent = large_sweep(launcher, "cluster=k8s", claim)
    items, on_the_volume, calls = {"jobs": [], "pods": [], "events": []}, {}, []

    def send(api, method, path, body=None, **query):
        calls.append(f"{method} {path.rpartition('/')[2]}")
        return json.dumps({"items": items[path.rpartition("/")[2]]})

    def execute(api, pod, command):
        calls.append("exec")
        yield json.dumps({folder: on_the_volume.get(folder) for folder in command[6:]}).encode()

    monkeypatch.setattr(Api, "send", send)
    monkeypatch.setattr(Api, "execute", execute)
    monkeypatch.setenv("KUBECONFIG", str(launcher.write("kubeconfig", "")))
    monkeypatch.setattr("launcher.clusters.k8s.api._load", lambda *_: calls.append("connect") or ("c", "n"))
    assert (set(states(sweep)), calls) == ({"pending"}, [])

    for run, state in sent:
        names = Names(run.record.run_id)
        mark_submitted(run, f"job/{names.of('training')}")
        metadata = names.metadata(KubernetesSettings(), "training") | {"creationTimestamp": "", "uid": ""}
        ending = {"succeeded": "Complete", "failed": "Failed", "skipped": "Failed"}.get(state)
        conditions = [{"type": ending, "status": "True"}] if ending else []
        items["jobs"].append({"metadata": metadata, "status": {"conditions": conditions}})
        if not ending:
            containers = [{"state": {"running": {}}, "lastState": {}}] if state == "running" else []
            status = {"phase": state.title(), "containerStatuses": containers}
            items["pods"].append({"metadata": metadata, "status": status})
        if state != "pending":
            record = {"state": state, "reason": "", "attempts": []}
            on_the_volume[f"/data/results/{run.record.run_id}/training"] = record

    assert states(sweep) == [*STATES * EACH, *["pending"] * EACH]
    pages = -(-len(sent) // 200)
    assert Counter(calls) == {"connect": 1, "GET jobs": 1, "GET pods": 1, "GET events": 1, "exec": pages}


def test_ray_is_asked_for_two_lists_and_a_few_points(launcher, monkeypatch):
    sweep, sent = large_sweep(launcher, "cluster=ray")
    jobs, told, calls = {}, {}, []

    def stream(dashboard, method, path, body=None):
        calls.append(path := unquote(path))
        job_id = path.rpartition("/")[2] if "?" not in path else path.split("/")[-2]
        if path.startswith("/api/jobs/"):
            answer = jobs[job_id] if job_id else list(jobs.values())
        elif BOARD in path:
            answer = {
                "data": {"result": {"": [f"{BOARD}/{i}/training.{state}" for i, state in told.items()]}}
            }
        elif "glob=" in path:
            answer = {"data": {"result": {"": ["progress.json"]}}}
        else:
            answer = {"job_id": job_id, "stages": {"training": {"state": told[job_id]}}}
        yield json.dumps(answer).encode()

    monkeypatch.setattr(Dashboard, "_stream", stream)
    assert (set(states(sweep)), calls, sweep.max_parallel) == ({"pending"}, [], 32)

    for run, state in sent:
        job_id = json.loads((run.folder / "request.json").read_text())["submission_id"]
        mark_submitted(run, job_id)
        status = {"skipped": "FAILED", "pending": "RUNNING"}.get(state, state.upper())
        jobs[job_id] = {"submission_id": job_id, "status": status, "driver_node_id": "head"}
        told[job_id] = state

    for _ in range(2):
        assert states(sweep) == [*STATES * EACH, *["pending"] * EACH]
    assert len(calls) == 2 * (2 + 3 * listing.MOST_READ)
    assert {path for path, count in Counter(calls).items() if count > 1} == set(calls[:2])
