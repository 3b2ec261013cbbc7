"""Writes runs and sweeps, and puts into them what their jobs would leave."""

import json
import os

from launcher.agent import checkpoints, records
from tests.support.sweeps import written_sweep

SIZE = 4096


def end(stage_dir, state="succeeded", results=None, **metrics):
    (stage_dir / "job_id").write_text("0\n")
    if results:
        (stage_dir / "output").mkdir(exist_ok=True)
        (stage_dir / "output/results.json").write_text(json.dumps({"metrics": results}))
    records.write_record(stage_dir, {"state": state, "attempts": [], "metrics": metrics})


def train(stage_dir, state="succeeded", **metrics):
    """Leaves a model, a sealed checkpoint and a token cache. Each large file has SIZE bytes."""
    checkpoint = stage_dir / "checkpoints/checkpoint-5"
    large = (checkpoint / "weights/a.safetensors", checkpoint / "optimizer/a.safetensors")
    for file in (
        *large,
        stage_dir / "output/model.safetensors",
        stage_dir / "tokens/0123456789ab/train.arrow",
    ):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(os.urandom(SIZE))
    (stage_dir / "output/config.json").write_text("{}")
    checkpoints.seal(checkpoint, 5)
    end(stage_dir, state, **metrics)


def trained_run(launcher, *overrides, state="succeeded", **metrics):
    run = launcher.dry_run(*launcher.script(""), *overrides)
    train(run / "training", state, **metrics)
    return run


def trained_sweep(launcher, *figures):
    """Has one point for each mapping of figures, which may hold a `state`."""
    sweep = written_sweep(launcher, *launcher.script(""), f"env_vars.N=range(0,{len(figures)})")
    for point, metrics in zip(sweep.points, figures, strict=True):
        train(point.run.folder / "training", **metrics)
    return sweep


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
