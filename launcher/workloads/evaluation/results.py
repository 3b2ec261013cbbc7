"""Measures the model, and its base if asked, and reports the figures."""

import gc
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from launcher.agent import contract
from launcher.agent.files import write_json
from launcher.workloads import heartbeats
from launcher.workloads.evaluation import subjects
from launcher.workloads.gpus import take_gpu
from launcher.workloads.models import Loaded
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.widths import without_cudnn_attention

Metrics = dict[str, float]
Measure = Callable[[Loaded, str], Metrics]
"""Measures a model. The second argument is the prefix for the names of any files that it writes."""


def take_gpus(run: StageRun[Any]) -> None:
    """Fails if the job was planned for GPUs that it cannot use. It would otherwise hold them and run on the CPU."""
    if os.environ.get(contract.NEEDS_GPU):
        take_gpu(0)
    # A fully tuned model is stored in fp32, and without this would leave the tensor cores idle. Its base is alike.
    if torch.cuda.is_available():
        torch.backends.cuda.matmul.allow_tf32 = run.settings.model.dtype == "auto"


@without_cudnn_attention()
def measure_and_report(run: StageRun[Any], data: Sequence[str], measure: Measure) -> None:
    subject = subjects.evaluated(run)
    loaded = _load(run, subject)
    figures = measure(loaded, "")
    report: dict[str, object] = {"model": subject.name, "data": list(data), "limit": run.settings.limit}
    report["metrics"] = _as_json(figures)
    # Saved now, so that a base model that fails to load costs nothing that was measured.
    _save(run, report)
    _require_finite(figures, subject)
    base_figures: Metrics = {}
    if run.settings.compare_with_base and (base := subjects.base(run, loaded)):
        del loaded
        gc.collect()
        torch.cuda.empty_cache()
        base_figures = measure(_load(run, base), "base_")
        _save(run, report | {"base": {"model": base.name, "metrics": _as_json(base_figures)}})
        _require_finite(base_figures, base)
    run.log_metrics(0, **figures, **{f"base_{name}": value for name, value in base_figures.items()})
    width = max(map(len, figures), default=0)
    for name, value in figures.items():
        beside = f"  (base: {base_figures[name]:.6g})" if name in base_figures else ""
        print(f"{name:<{width}}  {value:.6g}{beside}")


def _load(run: StageRun[Any], subject: subjects.EvaluatedModel) -> Loaded:
    with heartbeats.while_computing(run):
        loaded = subject.load()
    heartbeats.on_each_pass(run, loaded.model)
    return loaded


def _require_finite(figures: Metrics, subject: subjects.EvaluatedModel) -> None:
    """Fails on a score that is not finite. A standard error is exempt, since a single sample has none."""
    if wrong := [
        name for name, value in figures.items() if not math.isfinite(value) and "_stderr" not in name
    ]:
        raise WorkloadError(
            f"{subject.name} has scores that are not finite: {', '.join(wrong)}. Its weights have diverged, or "
            "overflow at their precision; for the latter, set model.dtype=float32."
        )


def _as_json(figures: Metrics) -> Mapping[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}


def _save(run: StageRun[Any], report: dict[str, object]) -> None:
    run.require_newest_attempt()
    write_json(run.output_dir / "results.json", report)
