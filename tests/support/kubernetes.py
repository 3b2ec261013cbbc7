"""The Kubernetes test bed, and the overrides that make a launch work on it."""

import gzip
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

from launcher.runs.run import Run
from launcher.verbs import control
from tests.support import kueue
from tests.support.driver import ROOT
from tests.support.testbeds import TESTBEDS, running
from tests.support.waiting import until

IMAGE = "localhost/base:1"
CRDS = Path(os.environ.get("K8S_CRDS") or ROOT.parent / "shared" / "testbeds" / "crds")
CHAIN = ["stages=[custom,conversion]", "conversion=generic/tiny", "custom.makes=[model]"]
_PROGRAMS = {"K8S_CACHE": os.environ.get("K8S_CACHE") or str(Path.home() / ".cache/k8s-testbed")}
"""Taken before a test changes HOME."""
_PYTHON_FOLDERS = sorted({"/usr", sys.base_prefix, sys.prefix} - {"/usr/local"})
_PYTHON_CLAIMS = {f"python-{n}": path for n, path in enumerate(_PYTHON_FOLDERS)}
_RESULTS = "{claimName: results, mountPath: /data}"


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

    def site(self, namespace, quota="pods=80,count/jobs.batch=300"):
        """Sets a namespace up as a real site has it: restricted pod security, a required queue, and a quota."""
        self.kubectl("create", "namespace", namespace, check=namespace != "default")
        rules = "pod-security.kubernetes.io/enforce=restricted", "queue=required"
        self.kubectl("label", "namespace", namespace, *rules)
        self._provide(namespace, {"results": self.volume, **_PYTHON_CLAIMS})
        queues = ({"name": name, "namespace": namespace} for name in (kueue.QUEUE, "busy", "q"))
        self.create(*({"apiVersion": kueue.API, "kind": "LocalQueue", "metadata": queue} for queue in queues))
        self.quota(namespace, quota)
        return f"cluster.namespace={namespace}"

    def quota(self, namespace, hard, name="site"):
        self.kubectl("create", "quota", name, "-n", namespace, f"--hard={hard}")
        until(lambda: self.kubectl("get", "quota", name, "-n", namespace, "-o", "jsonpath={.status.used}"))

    def _provide(self, namespace, claims):
        self.create(*(item for name, path in claims.items() for item in _claim(name, path, namespace)))
        until(lambda: self.kubectl("get", "serviceaccount", "default", "-n", namespace, check=False))
        phases = "get", "pvc", *claims, "-n", namespace, "-o", "jsonpath={..phase}"
        until(lambda: set(self.kubectl(*phases).split()) == {"Bound"})

    def overrides(self, volume=True):
        """For a namespace that `site` has set up. The image has no Python, so this machine's comes by claims."""
        claims = [
            f"{{claimName: {n}, mountPath: {path}, readOnly: true}}" for n, path in _PYTHON_CLAIMS.items()
        ]
        claims += [_RESULTS] if volume else []
        listed = f"cluster.persistent_volume_claims=[{', '.join(claims)}]"
        return [*_BASICS, f"cluster.queue_name={kueue.QUEUE}", listed]

    @cached_property
    def _lax_namespace(self):
        self.kubectl("create", "namespace", "lax")
        self._provide("lax", {"results": self.volume})
        return "cluster.namespace=lax"

    def lax_overrides(self, volume=True):
        """For a namespace without rules or a queue, where pods may be root and mount the node's folders."""
        mounts = ", ".join(f"{{hostPath: {path}, readOnly: true}}" for path in _PYTHON_FOLDERS)
        claims = [f"cluster.persistent_volume_claims=[{_RESULTS}]"] if volume else []
        return [*_BASICS, self._lax_namespace, f"cluster.volumes=[{mounts}]", *claims]

    def install_crd(self, plural):
        file = CRDS / f"{plural}.yaml.gz"
        if not file.exists():
            pytest.skip(f"{file} is missing. Set K8S_CRDS to a folder with the makers' CRDs, gzipped.")
        self.kubectl("apply", "--server-side", "-f", "-", stdin=gzip.decompress(file.read_bytes()).decode())
        until(lambda: self.kubectl("get", plural, "-o", "json", check=False))


_BASICS = ["cluster=k8s", f"container={IMAGE}", f"python={sys.executable}", "env_vars.OMP_NUM_THREADS=1"]


def _claim(name, path, namespace):
    shape = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    size, volume = {"storage": "1Gi"}, f"{namespace}-{name}"
    own = {"name": name, "namespace": namespace}
    yield {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": volume},
        "spec": {**shape, "capacity": size, "hostPath": {"path": str(path)}, "claimRef": own},
    }
    yield {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": own,
        "spec": {**shape, "resources": {"requests": size}, "volumeName": volume},
    }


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
        # Some tests' pods run as root, and must not be the first to make the folder that all share.
        for shared in (cluster.volume, cluster.volume / "results"):
            shared.mkdir()
            shared.chmod(0o777)
        cluster.kubectl("create", "-f", TESTBEDS / "k8s_rules.yaml")
        until(lambda: cluster.kubectl("get", "localqueues,workloads", "-o", "json", check=False))
        cluster.site("default")
        # The server takes a moment to load a policy.
        trial = ("create", "job", "trial", "--image", IMAGE, "--dry-run=server")
        until(lambda: not cluster.kubectl(*trial, check=False))
        with kueue.admitting():
            yield cluster
