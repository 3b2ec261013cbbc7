"""What would lose a result or leak a secret is rendered, and not submitted unless a key accepts it."""

import os
import re
import subprocess
import sys
import urllib.request
import zipfile

import pytest

from launcher import api
from launcher.clusters.k8s import site

ELSEWHERE = "cluster=ray", "cluster.address=http://head.invalid:8265"


class ContactError(Exception):
    """The launcher was about to talk to the cluster."""


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    def contact(*_, **__):
        raise ContactError

    monkeypatch.setattr(urllib.request, "urlopen", contact)
    monkeypatch.setattr(site, "Api", contact)
    monkeypatch.setattr("launcher.planning.preflight.before_submit", lambda *_: [])
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")


def test_a_recipe_without_a_volume_is_rendered_and_then_refused(launcher):
    key = "cluster.allow_ephemeral_results=true"
    done = launcher.cli("recipes=llama3/8b_finetune", "cluster=k8s", "dry_run=true")
    [folder] = launcher.results.iterdir()
    assert (folder / "training/manifest.yaml").exists()
    with pytest.raises(api.UsageError, match=key):
        api.submit(with_secrets(folder))
    assert key in done.stderr
    script = submit_sh(launcher, folder, HF_TOKEN="x")
    assert (script.returncode, key in script.stderr) == (2, True)


def submit_sh(launcher, folder, flags="", **variables):
    """Runs the script with a kubeconfig that does not exist, so that it can reach no cluster whatever it does."""
    for name in ("hydra", "jinja2", "omegaconf", "pathspec", "rich", "filelock"):
        launcher.write(f"bare/{name}.py", "raise ImportError")
    line = f'PYTHONPATH=$PYTHONPATH:{launcher.folder}/bare exec {sys.executable} {flags} "$@"'
    python = launcher.write("python", f"#!/bin/sh\n{line}")
    python.chmod(0o755)
    env = {"PATH": "/usr/bin:/bin", "PYTHON": python, "KUBECONFIG": launcher.folder / "absent", **variables}
    return subprocess.run(["bash", folder / "submit.sh"], env=env, capture_output=True, text=True)


def test_the_script_for_kubernetes_needs_two_packages_and_no_launcher(launcher):
    folder = launcher.dry_run("cluster=k8s", "training_cfg.run.name=check")
    script = submit_sh(launcher, folder)
    assert (script.returncode, "no cluster to talk to" in script.stderr) == (3, True), script.stderr
    script = submit_sh(launcher, folder, flags="-S")
    assert (script.returncode, "lacks kubernetes and pydantic" in script.stderr) == (2, True)


def test_the_runtime_holds_little_of_the_launching_side(launcher):
    with zipfile.ZipFile(launcher.dry_run(*launcher.script("")) / "runtime.zip") as archive:
        names = archive.namelist()
    assert {"launcher/agent/main.py", "launcher/clusters/ray/submission.py"} < set(names)
    left_out = r"launcher/(cli|config|planning|report|stages|verbs|rendering|clusters/slurm|.*/cluster\.py)"
    assert [name for name in names if re.match(left_out, name)] == []


def with_secrets(folder):
    run = api.find(folder)
    os.environ.update(dict.fromkeys(run.record.secrets, "a-made-up-value"))
    return run


@pytest.mark.parametrize(
    "overrides",
    [
        ["recipes=tiny/pretrain", "cluster.allow_ephemeral_results=true"],
        ["recipes=tiny/pretrain", "cluster.persistent_volume_claims=[{claimName: fsx, mountPath: /data}]"],
        ["training_cfg.run.name=check"],
    ],
    ids=["accepted", "a volume", "the cluster check"],
)
def test_what_loses_nothing_unawares_goes_to_kubernetes(launcher, overrides):
    with pytest.raises(ContactError):
        api.submit(api.find(launcher.dry_run("cluster=k8s", *overrides)))


@pytest.mark.parametrize("secret", ["HF_TOKEN", "RAY_AUTH_TOKEN"])
def test_no_secret_goes_to_ray_unencrypted(launcher, monkeypatch, secret):
    monkeypatch.delenv("RAY_AUTH_MODE")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(launcher.folder / "absent"))
    monkeypatch.setenv(secret, "a-made-up-value")
    with pytest.raises(api.UsageError, match=r"unencrypted.*cluster\.allow_plaintext_secrets=true"):
        api.submit(api.find(launcher.dry_run(*launcher.script(""), *ELSEWHERE)))


@pytest.mark.parametrize(
    ("overrides", "token"),
    [
        ([*ELSEWHERE, "cluster.allow_plaintext_secrets=true"], "a-made-up-value"),
        (["cluster=ray", "cluster.address=https://head.invalid"], "a-made-up-value"),
        (["cluster=ray", "cluster.address=http://localhost:8265"], "a-made-up-value"),
        (ELSEWHERE, ""),
    ],
    ids=["accepted", "https", "a tunnel", "no secret"],
)
def test_what_leaks_nothing_unawares_goes_to_ray(launcher, monkeypatch, overrides, token):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(ContactError):
        api.submit(api.find(launcher.dry_run(*launcher.script(""), *overrides)))
