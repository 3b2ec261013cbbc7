"""Checks before the queue what only another machine knows: the login node's paths and Python, and the hub's consent."""

import json
import os
import sys

from launcher.agent.packages import is_present
from launcher.clusters.machine import Machine
from launcher.planning.check import Check, Failure
from launcher.runs.stamps import Stats, stats_of

_MODEL_FILES = ("config.json", "adapter_config.json", "bottleneck_config.json", "checkpoint-*")
_PROBE = """
import json, re, sys
try: from importlib import metadata, util
except ImportError: names = []
else: names = [re.split(r"[^\\w.-]", name)[0] for name in sys.argv[1:]]
missing = [name for name in names if not (util.find_spec(name) or any(True for _ in metadata.distributions(name=name)))]
print(json.dumps([sys.version_info[:2], missing]))
"""
_SECONDS = 10


def machine_at(host: str | None) -> Machine:
    if not host:
        return Machine()
    from launcher.clusters.ssh.connection import connection_to

    return connection_to(host)


def check_path_there(check: Check) -> Failure | None:
    """Checks a path of a run that goes to a login node, whether or not its files travel."""
    from launcher.clusters.ssh.connection import connection_to

    details, connection = check.details, connection_to(check.details["host"])
    path, where = details["here"], connection.where
    if details.get("is_written"):
        problem = f"cannot be made {where}"
        return (
            None
            if connection.can_make(path)
            else Failure(problem, "Give an absolute path of the cluster. If it can")
        )
    here = stats_of(path) if details.get("is_ambiguous") else []
    if here and (there := connection.stats_of(path)) and _sizes(here) != _sizes(there):
        cure = (
            "Say which is meant: cluster.send_inputs=true sends this machine's, and false takes the cluster's"
        )
        return Failure(f"exists both here and {where}, with other contents", f"{cure}. To go on unasked")
    if details.get("travels"):
        return None
    if not connection.exists(path):
        if here:
            cure = "Copy it there and give that path, or add cluster.send_inputs=true"
            return Failure(
                f"is too large to travel with the run, and does not exist {where}",
                f"{cure}. If the nodes have it",
            )
        problem = f"does not exist {where}" if os.path.exists(path) else f"exists neither here nor {where}"
        return Failure(problem, "Give the full path that it has on the cluster. If only the nodes have it")
    if details.get("is_model") and not any(connection.exists(f"{path}/{name}") for name in _MODEL_FILES):
        return Failure(
            f"holds no config.json {where}", "Name the folder of a model. If only the nodes have it"
        )
    return None


def _sizes(stats: Stats) -> list[tuple[str, int]]:
    return [(name, size) for name, size, _ in stats]


def check_interpreter(check: Check) -> Failure | None:
    python, wanted, machine = check.subject, check.details["packages"], machine_at(check.details["host"])
    if python == sys.executable and not check.details["host"]:
        version, missing = list(sys.version_info[:2]), [name for name in wanted if not is_present(name)]
    else:
        done = machine.run([python, "-c", _PROBE, *wanted])
        if done.status:
            return Failure(
                f"does not start {machine.where}, so only the nodes may have it", "", is_certain=False
            )
        version, missing = json.loads(done.output.splitlines()[-1])
    others = "`python` to another, or `container` to an image. If the nodes have another by that name"
    if version < (oldest := check.details["oldest"]):
        own, needed = (".".join(map(str, numbers)) for numbers in (version, oldest))
        return Failure(f"is Python {own} {machine.where}, and the jobs need {needed}", f"Set {others}")
    if missing:
        return Failure(
            f"lacks {', '.join(missing)} {machine.where}", f"Add install_stack=true, or set {others}"
        )
    return None


def check_access(name: str, token: str) -> Failure | None:
    """Asks the hub whether the token may read a gated model. Only a clear no counts."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), token=token, timeout=_SECONDS)
    except errors.GatedRepoError:
        cure = (
            f"Accept its terms at {constants.ENDPOINT}/{name} with the token's account, and wait for approval"
        )
        return Failure(
            "is gated, and the hub does not let this token read it", f"{cure}. If the nodes have the model"
        )
    except Exception:  # The hub may be out of reach from here, and its library raises many types.
        return None
    return None
