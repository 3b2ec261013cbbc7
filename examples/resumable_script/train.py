"""A training script that survives crashes, hangs and time limits, and ends with the same weights as without them.

    python main.py training_cfg.entry_script=examples/resumable_script/train.py training_cfg.run.ntasks_per_node=2

It fits a small network to a sine. docs/resuming.md explains the variables.
"""

import argparse
import json
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from launcher.agent import checkpoints  # in every job, with nothing to install


def train_step(model, momentum, step):
    # With a seed for each step and rank, there is no random state or position in the data to save.
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    x = torch.rand(64, 1) * 6 - 3
    loss = (model(x) - x.sin()).square().mean()
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            dist.all_reduce(weight.grad)
            weight -= 0.01 * momentum[name].mul_(0.9).add_(weight.grad / dist.get_world_size())
    return loss.item()


def save(model, momentum, step):
    root = Path(os.environ["LAUNCHER_CHECKPOINT_DIR"])
    folder = checkpoints.folder_for(root, step)
    checkpoints.remove(folder)
    folder.mkdir(parents=True)
    save_file(model.state_dict(), folder / "weights.safetensors")
    save_file(momentum, folder / "momentum.safetensors")
    checkpoints.seal(folder, step)  # only now does it count
    checkpoints.prune(root, step, keep=2)


def log(**figures):
    line = {**figures, "time": time.time(), "attempt": int(os.environ["LAUNCHER_ATTEMPT"])}
    with open(os.environ["LAUNCHER_METRICS_FILE"], "a") as file:
        print(json.dumps(line), file=file)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--save-every", type=int, default=100)
    options = parser.parse_args()
    warned = threading.Event()
    # Some Slurm sites announce a pre-emption with SIGTERM to every process.
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda *_: warned.set())

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    momentum, done = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}, 0
    if found := os.environ["LAUNCHER_RESUME_FROM"]:
        model.load_state_dict(load_file(f"{found}/weights.safetensors"))
        momentum, done = load_file(f"{found}/momentum.safetensors"), checkpoints.step_of(Path(found))

    for step in range(done + 1, options.steps + 1):
        loss = train_step(model, momentum, step)
        Path(os.environ["LAUNCHER_HEARTBEAT_FILE"]).touch()
        # Ranks hear the warning at different moments, and must stop at the same step.
        stopping = torch.tensor(int(warned.is_set()))
        dist.all_reduce(stopping)
        if dist.get_rank() == 0:
            log(step=step, loss=loss, total_steps=options.steps)
            if stopping or step % options.save_every == 0:
                save(model, momentum, step)
        if stopping:
            Path(os.environ["LAUNCHER_PAUSED_FILE"]).touch()
            break
    else:
        if dist.get_rank() == 0:
            save_file(model.state_dict(), f"{os.environ['LAUNCHER_OUTPUT_DIR']}/model.safetensors")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
