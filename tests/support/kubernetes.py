"""The Kubernetes test bed, and the overrides that make a launch work on it."""

import gzip
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from launcher.runs.run import Run
from launcher.verbs import control
from tests.support.driver import ROOT
from tests.support.testbeds import running
from tests.support.waiting import until

IMAGE = "localhost/base:1"
CRDS = Path(os.environ.get("K8S_CRDS") or ROOT.parent / "shared" / "testbeds" / "crds")
CHAIN = ["stages=[custom,conversion]", "conversion=generic/tiny", "custom.makes=[model]"]
_PROGRAMS = {"K8S_CACHE": os.environ.get("K8S_CACHE") or str(Path.home() / ".cache/k8s-testbed")}
"""Taken before a test changes HOME."""
_PYTHON_FOLDERS = sorted({"/usr", sys.base_prefix, sys.prefix} - {"/usr/local"})


@dataclass
class Kubernetes:
    folder: Path

    @property
    def volume(self):
        """The folder behind the claim `results`, which the pods see at /data."""
        return self.folder / "volume"

    def kubectl(self, *arguments, stdin=None, check=True):
        done = subprocess.run(["kubectl", *map(str, arguments)], input=stdin, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def create(self, *objects):
        self.kubectl("create", "-f", "-", stdin="\n".join(map(json.dumps, objects)))

    def objects(
        self, run, kinds="jobs,pods,services,configmaps,secrets,serviceaccounts,roles,rolebindings", **labels
    ):
        """Those of a run, in any namespace."""
        found = self.kubectl("get", kinds, "-A", "-o", "json", "-l", selector(run, **labels))
        return json.loads(found)["items"]

    def namespace(self, name, *labels):
        self.kubectl("create", "namespace", name)
        if labels:
            self.kubectl("label", "namespace", name, *labels)
        until(lambda: self.kubectl("get", "serviceaccount", "default", "-n", name, check=False))

    def claim(self, name, path, namespace="default"):
        shape = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        size, volume = {"storage": "1Gi"}, f"{namespace}-{name}"
        self.create(
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": volume},
                "spec": {**shape, "capacity": size, "hostPath": {"path": str(path)}}
                | {"claimRef": {"name": name, "namespace": namespace}},
            },
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": name, "namespace": namespace},
                "spec": {**shape, "resources": {"requests": size}, "volumeName": volume},
            },
        )

    def overrides(self, volume=True):
        """The image has no Python, so this machine's is mounted."""
        mounts = ", ".join(f"{{hostPath: {path}, readOnly: true}}" for path in _PYTHON_FOLDERS)
        claims = ["cluster.persistent_volume_claims=[{claimName: results, mountPath: /data}]"]
        return [*_BASICS, f"cluster.volumes=[{mounts}]", *claims * volume]

    def restricted_overrides(self, namespace):
        """For a new namespace that enforces the `restricted` level, where Python too must come by claims."""
        self.namespace(namespace, "pod-security.kubernetes.io/enforce=restricted")
        self.claim("results", self.volume, namespace)
        claims = ["{claimName: results, mountPath: /data}"]
        for n, path in enumerate(_PYTHON_FOLDERS):
            self.claim(f"python-{n}", path, namespace)
            claims.append(f"{{claimName: python-{n}, mountPath: {path}, readOnly: true}}")
        return [
            *_BASICS,
            f"cluster.namespace={namespace}",
            f"cluster.persistent_volume_claims=[{', '.join(claims)}]",
        ]

    def install_crd(self, plural):
        file = CRDS / f"{plural}.yaml.gz"
        if not file.exists():
            pytest.skip(f"{file} is missing. Set K8S_CRDS to a folder with the makers' CRDs, gzipped.")
        self.kubectl("apply", "--server-side", "-f", "-", stdin=gzip.decompress(file.read_bytes()).decode())
        until(lambda: self.kubectl("get", plural, "-o", "json", check=False))


_BASICS = ["cluster=k8s", f"container={IMAGE}", f"python={sys.executable}", "env_vars.OMP_NUM_THREADS=1"]


def selector(run, stage=None, part=None):
    from launcher.clusters.k8s.names import STAGE_LABEL, Names, stage_label

    label = stage_label(stage) if stage else part
    return Names(run.name).selector + (f",{STAGE_LABEL}={label}" if label else "")


def submit(run, **secrets):
    control.submit(Run.open(run), secrets)
    return run


def stages(run):
    return {stage.name: stage for stage in control.status(Run.open(run)).stages}


def ended(run):
    until(lambda: control.status(Run.open(run)).state.is_over, what=f"the end of {run}")
    return stages(run)


@contextmanager
def kubernetes_cluster():
    with running("k8s.sh", env=_PROGRAMS) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(folder / "state" / "kubeconfig"))
        patch.setenv("KUBECACHEDIR", str(folder / "state" / "cache"))
        patch.setenv("PYTHON", sys.executable)
        patch.setenv("PATH", str(folder / "state" / "bin"), prepend=os.pathsep)
        cluster = Kubernetes(folder)
        cluster.volume.mkdir()
        cluster.volume.chmod(0o777)
        cluster.claim("results", cluster.volume)
        yield cluster
