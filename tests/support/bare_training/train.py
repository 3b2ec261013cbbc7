"""Data-parallel training with no torch, which starts in a fraction of a second. It takes its steps as an argument.

Each rank has a random stream and a momentum of its own, so the final weights show a step that was lost or done twice,
and a checkpoint that mixes two steps.
"""

import json
import math
import os
import random
import signal
import socket
import sys
import time
from pathlib import Path

from launcher.agent import checkpoints, network

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ROOT = Path(os.environ["LAUNCHER_CHECKPOINT_DIR"])
TERMS = 16


def connect():
    """Returns rank 0's streams to the others, or another's to rank 0."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if RANK == 0:
        with network.listen(*address) as server:
            return [server.accept()[0].makefile("rw") for _ in range(SIZE - 1)]
    while True:
        try:
            return [socket.create_connection(address).makefile("rw")]
        except OSError:
            time.sleep(0.05)


def receive(stream):
    if not (line := stream.readline()):
        raise ConnectionError("Connection closed by peer")
    return json.loads(line)


def all_sum(streams, values):
    if RANK == 0:
        values = [math.fsum(column) for column in zip(values, *map(receive, streams), strict=True)]
    for stream in streams:
        print(json.dumps(values), file=stream, flush=True)
    return values if RANK == 0 else receive(streams[0])


def train_step(streams, weights, momentum, data):
    """Fits a sum of sines to a line."""
    x = data.uniform(-3, 3)
    terms = [math.sin(x * (n + 1)) for n in range(TERMS)]
    error = math.fsum(weight * term for weight, term in zip(weights, terms, strict=True)) - x
    momentum[:] = [0.9 * old + error * term for old, term in zip(momentum, terms, strict=True)]
    weights[:] = [w - 0.001 * change for w, change in zip(weights, all_sum(streams, momentum), strict=True)]
    return error**2


def save(streams, step, weights, momentum, data):
    folder = checkpoints.folder_for(ROOT, step)
    if RANK == 0:
        checkpoints.remove(folder)
        folder.mkdir(parents=True)
        (folder / "weights.json").write_text(json.dumps(weights))
    all_sum(streams, [])
    (folder / f"optimizer-{RANK}.json").write_text(json.dumps([momentum, data.getstate()[1]]))
    all_sum(streams, [])
    if RANK == 0:
        checkpoints.seal(folder, step)
        checkpoints.prune(ROOT, step, keep=2)


def main(steps, save_every):
    warned = []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda *_: warned.append(True))
    streams = connect()
    weights, momentum, data, done = [0.0] * TERMS, [0.0] * TERMS, random.Random(RANK), 0
    if found := os.environ["LAUNCHER_RESUME_FROM"]:
        weights, done = json.loads(Path(found, "weights.json").read_text()), checkpoints.step_of(Path(found))
        momentum, state = json.loads(Path(found, f"optimizer-{RANK}.json").read_text())
        data.setstate((data.VERSION, tuple(state), None))
    for step in range(done + 1, steps + 1):
        loss = train_step(streams, weights, momentum, data)
        Path(os.environ["LAUNCHER_HEARTBEAT_FILE"]).touch()
        (stopping,) = all_sum(streams, [len(warned)])
        if RANK == 0:
            line = {"step": step, "loss": loss, "time": time.time()}
            with open(os.environ["LAUNCHER_METRICS_FILE"], "a") as file:
                print(json.dumps(line | {"attempt": int(os.environ["LAUNCHER_ATTEMPT"])}), file=file)
        if stopping or step % save_every == 0:
            save(streams, step, weights, momentum, data)
        if stopping:
            Path(os.environ["LAUNCHER_PAUSED_FILE"]).touch()
            return
    if RANK == 0:
        Path(os.environ["LAUNCHER_OUTPUT_DIR"], "weights.json").write_text(json.dumps(weights))


main(*map(int, sys.argv[1:]))
