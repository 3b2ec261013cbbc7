"""Holds real training back from outside, so that a fault finds it at work however fast the machine is.

Files in the folder $PACING steer rank 0. `step-N` holds it before it logs its Nth step, and `held` appears then.
Where there is a link `leash`, its target is four words:

    ATTEMPT STEP FILE WRITER

Only that attempt logs steps, and none after that step; it keeps up its heartbeats meanwhile. It is held for good before
it writes a checkpoint's file with FILE in its path, and `held` then links to that. If WRITER is `background`, our
trainers write a tiny model's checkpoints as they do a large one's.
"""

import os
import sys
import time

_STEP_SECONDS = 0.1
_logged = []


def _last_step(metrics):
    try:
        with open(metrics, "rb") as file:
            # A full disk leaves half a line, to which a script's next attempt adds its first.
            return int(file.readlines()[-1].rpartition(b"{")[2].split(b",")[0].split()[-1])
    except (OSError, IndexError, ValueError):
        return 0


def _hold(name):
    gate = f"{os.environ['PACING']}/{name}"
    if os.path.exists(gate):
        open(f"{os.environ['PACING']}/held", "w").close()
    # A warning ends the hold, as the step must be finished to be saved.
    while os.path.exists(gate) and not os.path.exists(os.environ["LAUNCHER_STOP_FILE"]):
        time.sleep(0.02)


def _leash():
    try:
        attempt, step, name, writer = os.readlink(f"{os.environ['PACING']}/leash").split()
    except FileNotFoundError:
        return True, sys.maxsize, "nothing", "foreground"
    return attempt == os.environ["LAUNCHER_ATTEMPT"], int(step), name, writer


def _before_a_step(metrics):
    time.sleep(_STEP_SECONDS)
    last = _last_step(metrics) if _logged else 0
    while not os.path.exists(os.environ["LAUNCHER_STOP_FILE"]):
        is_mine, step, *_ = _leash()
        if is_mine and last < step:
            break
        os.close(os.open(os.environ["LAUNCHER_HEARTBEAT_FILE"], os.O_CREAT | os.O_WRONLY | os.O_TRUNC))
        time.sleep(0.1)
    _logged.append(True)
    if store := sys.modules.get("launcher.workloads.training.checkpoint_store"):
        store.LEAST_IN_THE_BACKGROUND = 0 if _leash()[3] == "background" else sys.maxsize


def _before_a_write(path):
    is_mine, _, name, _ = _leash()
    if is_mine and name in path.partition("/checkpoints/")[2]:
        os.symlink(path, f"{os.environ['PACING']}/held")
        while True:
            time.sleep(60)


def _on_event(event, arguments):
    if event != "open" or arguments[1] not in ("a", "a+", "w"):
        return
    path, is_leashed = str(arguments[0]), os.path.islink(f"{os.environ['PACING']}/leash")
    if path.endswith("/metrics.jsonl"):
        _before_a_step(path) if is_leashed else _hold(f"step-{_last_step(path) + 1}")
    elif is_leashed:
        _before_a_write(path)


if os.environ.get("RANK") == "0" and "PACING" in os.environ:
    sys.addaudithook(_on_event)
