"""Holds real training back from outside, so that a fault finds it at work however fast the machine is.

Files in the folder $PACING steer it. While `slow` exists, each step and checkpoint takes a little longer.
`step-N` and `seal-N` hold rank 0 before it logs its Nth step, or before it seals checkpoint N; `held` appears then.
"""

import os
import sys
import time


def _last_step(metrics):
    try:
        with open(metrics, "rb") as file:
            return int(file.readlines()[-1].split(b",")[0].split()[-1])
    except (OSError, IndexError, ValueError):
        return 0


def _hold(name):
    gate = f"{os.environ['PACING']}/{name}"
    if os.path.exists(gate):
        open(f"{os.environ['PACING']}/held", "w").close()
    # A warning ends the hold, as the step must be finished to be saved.
    while os.path.exists(gate) and not os.path.exists(os.environ["LAUNCHER_STOP_FILE"]):
        time.sleep(0.02)


def _on_event(event, arguments):
    if event != "open" or arguments[1] not in ("a", "w"):
        return
    path = str(arguments[0])
    if path.endswith("/metrics.jsonl"):
        time.sleep(0.3 * os.path.exists(f"{os.environ['PACING']}/slow"))
        _hold(f"step-{_last_step(path) + 1}")
    elif "/.manifest.json." in path:
        time.sleep(0.2 * os.path.exists(f"{os.environ['PACING']}/slow"))
        _hold(f"seal-{path.split('/')[-2].split('-')[1]}")


if os.environ.get("RANK") == "0" and "PACING" in os.environ:
    sys.addaudithook(_on_event)
