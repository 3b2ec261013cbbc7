"""Plays Kueue's part on the test bed: it admits the Jobs of one queue, and leaves those of any other waiting."""

import os
import subprocess
import threading
from contextlib import contextmanager

LABEL, QUEUE = "kueue.x-k8s.io/queue-name", "team"
API = "kueue.x-k8s.io/v1beta2"


@contextmanager
def admitting():
    env = dict(os.environ)  # a test may take on another user's kubeconfig
    line = r'{.metadata.namespace} {.metadata.name} {.spec.suspend}{"\n"}'
    watching = ["kubectl", "get", "jobs", "-A", "-l", f"{LABEL}={QUEUE}", "--watch", "-o", f"jsonpath={line}"]

    def admit(lines):
        for namespace, name, suspended in map(str.split, lines):
            if suspended == "true":
                patch = ["patch", "job", "-n", namespace, name, "-p", '{"spec": {"suspend": false}}']
                subprocess.run(["kubectl", *patch], env=env, capture_output=True)

    with subprocess.Popen(watching, stdout=subprocess.PIPE, text=True) as watch:
        thread = threading.Thread(target=admit, args=[watch.stdout])
        thread.start()
        try:
            yield
        finally:
            watch.terminate()
            thread.join()


def pending_workload(job, message):
    """The Workload that Kueue keeps for a Job which does not fit its queue."""
    labels = {"kueue.x-k8s.io/job-uid": job["metadata"]["uid"]}
    metadata = {key: job["metadata"][key] for key in ("name", "namespace")} | {"labels": labels}
    condition = {"type": "QuotaReserved", "status": "False", "reason": "Pending", "message": message}
    return {
        "apiVersion": API,
        "kind": "Workload",
        "metadata": metadata,
        "status": {"conditions": [condition]},
    }
