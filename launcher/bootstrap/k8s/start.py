"""Starts a stage's pod: lays out the run folder, runs the agent, and leaves its record in the pod's status.

Its arguments are the folder that the ConfigMaps are mounted at, and the stage's folder.
"""

from __future__ import annotations

import hashlib
import json
import os
import pwd
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

from launcher.agent import cancellation, contract, go_on, privacy, process_tree, records
from launcher.agent.files import atomic_file
from launcher.bootstrap.k8s import turns

ARCHIVE = "files.tar.gz"
LAID_OUT = ".laid-out-"
POD_INDEX = "LAUNCHER_POD_INDEX"

OUT_OF_MEMORY = "out of memory. Raise cluster.memory, or use less"

_KILL_COUNTS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")
_LONGEST_MESSAGE = 4096
_MOST_WARNINGS = 5
_OF_THE_SPEND = ("outcome", "started", "ended", "prepared", "nodes", "dollars_per_hour", "metered")
_LINGER_SECONDS = 5


def lay_out(payload: Path, run_dir: Path) -> None:
    """Unpacks the run. Many pods may do so at once: they write the same bytes, and each file appears whole."""
    digest = hashlib.sha256((payload / ARCHIVE).read_bytes()).hexdigest()
    done = run_dir / f"{LAID_OUT}{digest[:16]}"
    if done.exists():
        return
    # A payload that is new here comes from `resume`. In the launcher's own folder, a mark is that of an early `cancel`.
    if not (run_dir / "submit.sh").exists():
        (run_dir / cancellation.FILE).unlink(missing_ok=True)
    place(run_dir / contract.RUNTIME_FILE, (payload / contract.RUNTIME_FILE).read_bytes(), 0o644)
    with tarfile.open(payload / ARCHIVE) as archive:
        for member in archive.getmembers():
            if Path(member.name).parts[1:] == (privacy.SOURCES_FILE,) and (
                file := archive.extractfile(member)
            ):
                privacy.close(run_dir, privacy.Sources.parse(file.read().decode()).elsewhere)
        for member in archive.getmembers():
            if member.isdir():
                (run_dir / member.name).mkdir(parents=True, exist_ok=True)
            elif file := archive.extractfile(member):
                place(run_dir / member.name, file.read(), member.mode | 0o600)
    done.touch()


def place(path: Path, data: bytes, mode: int) -> None:
    # The volume may hold the launcher's own run folder, whose run.json has gained job ids since.
    if path.exists() and (path.name == "run.json" or path.read_bytes() == data):
        return
    with atomic_file(path, parents=True, mode=0o600) as file:
        file.write(data)
        os.fchmod(file.fileno(), mode)


def pod_environment(run_dir: Path) -> dict[str, str]:
    # Operators add their own idea of the ranks, which would make one process take itself for many.
    env = {
        k: v for k, v in os.environ.items() if k not in ("RANK", "WORLD_SIZE") and not k.startswith("PET_")
    }
    if not os.access(env.get("HOME") or "/nonexistent", os.W_OK):
        env["HOME"] = tempfile.mkdtemp(prefix="home-")
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        env.setdefault("USER", "launcher")  # torch names its caches after the user
    env.setdefault("HF_HOME", str(run_dir.parent / ".cache" / "huggingface"))
    return env


def as_message(record: dict[str, Any]) -> str:
    """Returns the record as JSON, with as much of its detail as Kubernetes keeps."""
    short = {**record, "last_lines": list(record.get("last_lines", ()))}
    events = [{**event, "message": str(event["message"])[:200]} for event in record.get("events", ())]
    cuts: list[dict[str, Any]] = [
        {"attempts": [{name: a[name] for name in _OF_THE_SPEND if name in a} for a in record["attempts"]]},
        *({"events": events[-most:]} for most in (10, 3) if events),
        {"attempts": [{"outcome": attempt.get("outcome")} for attempt in record["attempts"]]},
        {"metrics": dict(list(record.get("metrics", {}).items())[:12]), "reason": record["reason"][:300]},
    ]
    if "data" in record:
        cuts.append({"data": {**record["data"], "reasons": record["data"].get("reasons", [])[:3]}})
    if warnings := record.get("warnings"):
        more = [f"{len(warnings) - _MOST_WARNINGS} more warnings are in the log"]
        kept = [warning[:250] for warning in warnings[:_MOST_WARNINGS]]
        cuts.append({"warnings": kept + more if len(warnings) > _MOST_WARNINGS else kept})
    results = [name for name in ("results", "base_results") if name in record]
    cuts.append({name: dict(list(record[name].items())[:12]) for name in results})
    last_cut: dict[str, Any] = {"attempts": [{}] * len(record["attempts"]), "metrics": {}}
    last_cut.update({name: {} for name in results}, **({"events": []} if events else {}))
    while len(text := json.dumps(short, separators=(",", ":"))) > _LONGEST_MESSAGE:
        if cuts:
            short.update(cuts.pop(0))
        elif short["last_lines"]:
            del short["last_lines"][0]
        else:
            return json.dumps({**short, **last_cut}, separators=(",", ":"))
    return text


def _run_agent(stage_dir: Path, env: dict[str, str]) -> int:
    if file := env.get(contract.FAULTY_NODE_FILE):
        Path(file).unlink(missing_ok=True)
    agent = subprocess.Popen(
        [sys.executable, str(stage_dir.parent / contract.RUNTIME_FILE), str(stage_dir)], env=env
    )
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda received, _: agent.send_signal(received))
    status = agent.wait()
    if status == records.EXIT_INTERRUPTED:
        is_faulty = file and go_on.faulty_node(Path(file)) == int(env["NODE_RANK"])
        return turns.EXIT_FAULTY_NODE if is_faulty else turns.EXIT_REPLACE_ME
    return process_tree.shell_status(status)


def _ran_out_of_memory() -> bool:
    """Kubernetes need not notice when the kernel kills only one of a container's processes."""
    counts = "".join(Path(file).read_text() for file in _KILL_COUNTS if os.access(file, os.R_OK))
    return bool(re.search(r"^oom_kill [1-9]", counts, re.MULTILINE))


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(turns.EXIT_REPLACE_ME))
    payload, stage_dir = map(Path, sys.argv[1:])
    try:
        lay_out(payload, stage_dir.parent)
    except OSError as error:
        problem = (
            f"user {os.getuid()} cannot write the run folder: {error}. "
            "Set cluster.run_as_user to the volume's owner, or choose another cluster.results_dir"
        )
        turns.leave_message(problem)
        sys.exit(f"error: {problem}")
    env = pod_environment(stage_dir.parent)
    env["NODE_RANK"] = env.pop(POD_INDEX)
    record = records.read_record(stage_dir)
    # A pod that replaces another after the verdict would wait in vain for its peers.
    status = (
        records.exit_status(record) if record and records.is_final(record) else _run_agent(stage_dir, env)
    )
    if record := records.read_record(stage_dir):
        if status == records.EXIT_FAILED and OUT_OF_MEMORY not in record["reason"] and _ran_out_of_memory():
            record["reason"] += f": {OUT_OF_MEMORY}"
            records.write_record(stage_dir, record)
        turns.leave_message(as_message(record))
    elif status == records.EXIT_FAILED and env.get(contract.SHARED_STORAGE) == "0":
        # The first pod to fail has the others deleted, and only node 0 holds the record.
        time.sleep(_LINGER_SECONDS)
    sys.exit(status)
