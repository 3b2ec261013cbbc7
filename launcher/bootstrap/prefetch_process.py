"""Runs prefetch.py in a process of its own, with the jobs' variables, where they will see the cache that it fills."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from launcher.agent.files import read_json
from launcher.bootstrap import prefetch

_TICK_SECONDS = 0.2


def fetch(
    run_dirs: Sequence[Path],
    runtime: Path,
    environment: Mapping[str, str],
    shared: Sequence[Path],
    tick: Callable[[], None] = lambda: None,
    doubts_access: bool = False,
) -> str | None:
    """Returns why the hub has refused, or None if the stages may start.

    The runs must agree in their variables. Nothing is fetched unless the cache is on the disk of a folder in
    `shared`. `tick` raises to end the fetch.
    """
    wanted = read_json(run_dirs[0] / prefetch.FILE)
    env = {**environment, **wanted["env"]}
    if _disk_of(cache := _cache_of(env)) not in map(_disk_of, shared):
        print(f"Nothing is fetched ahead, since the hub's cache {cache} is on no shared disk.", flush=True)
        return None
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(runtime), env.get("PYTHONPATH")]))
    secrets = [env[name] for name in wanted["secrets"] if env.get(name)]
    command = [
        sys.executable,
        "-m",
        prefetch.__name__,
        *([prefetch.DOUBT_ACCESS] if doubts_access else []),
        *map(str, run_dirs),
    ]
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace"
    ) as process:
        assert process.stdout and process.stderr
        relay = threading.Thread(target=_relay, args=(process.stderr, secrets), daemon=True)
        relay.start()
        try:
            while process.poll() is None:
                tick()
                time.sleep(_TICK_SECONDS)
        finally:
            process.kill()
        relay.join()
        refusal = _without(secrets, process.stdout.read().strip())
    if process.returncode != prefetch.REFUSED or not refusal:
        return None
    print(f"error: {refusal}.", flush=True)
    return refusal


def _relay(lines: Iterable[str], secrets: Sequence[str]) -> None:
    for line in lines:
        print(_without(secrets, line), end="", flush=True)


def _without(secrets: Iterable[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _cache_of(env: Mapping[str, str]) -> Path:
    caches = env.get("XDG_CACHE_HOME") or f"{env.get('HOME', '')}/.cache"
    home = env.get("HF_HOME") or f"{caches}/huggingface"
    return Path(os.path.expanduser(env.get("HF_HUB_CACHE") or f"{home}/hub"))


def _disk_of(path: Path) -> int:
    return next(folder for folder in (path, *path.absolute().parents) if os.path.exists(folder)).stat().st_dev
