"""Checks each path that is meant for GPUs for the right loss, then measures speed and memory on one GPU.

    python benchmarks/gpu.py [WORD ...]    # only the rows that have one of these
    python benchmarks/gpu.py --rehearse    # the same on a CPU, with tiny sizes; its figures mean nothing

It needs no network: the weights and the text are random. The 8B model takes 16 GB in the temporary folder.
Our side is the training workload itself. The other side, in plain_transformers.py, shares no code with it.
It exits with 1 if a loss is wrong, a speed-up was left off, or a run failed for another reason than memory.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import plain_transformers
import torch
import yaml
from plain_transformers import Task

from launcher.hardware import cuda
from launcher.hardware.instance import CPU, Instance
from launcher.plan import Job
from launcher.settings.base import with_values
from launcher.settings.kinds import Device
from launcher.settings.training import TrainingSettings
from launcher.stages.base import Context
from launcher.stages.training.stage import Training
from launcher.workloads.imports import hide_unused_deepspeed
from launcher.workloads.stage_run import StageRun
from launcher.workloads.training import supervised
from launcher.workloads.training.disk_space import DiskSpace
from launcher.workloads.training.session import Session
from launcher.workloads.training.world import World
from validations import flops

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_SIZES = {"small": (512, 1536, 2, 8, 2), "1B": (2048, 8192, 16, 32, 8), "8B": (4096, 14336, 32, 32, 8)}
_TINY, _TINY_VOCABULARY, _VOCABULARY = (64, 128, 2, 4, 2), 512, 128256
_SHRINK = 64
"""A rehearsal's examples are this many times shorter."""

_OFF = {"trainer.compile": False, "trainer.chunked_loss": False, "model.activation_checkpointing": False}
_ON = {"trainer.compile": True, "trainer.chunked_loss": True, "model.activation_checkpointing": "selective"}
_FP8 = _ON | {"trainer.precision": "fp8"}
_MIXED = (1024, 704, 640, 448, 320, 256, 192, 128)
_EVEN = (256,) * 16
"""These fill rows of 1,024 tokens exactly. Mixed ones would be packed with those of the next step."""
_LEAST_WIDTH, _WARM_STEPS = 1024, 4


@dataclass(frozen=True)
class Row:
    name: str
    size: str
    lengths: tuple[int, ...]
    """One rank's examples of a step have these. Every step has the same ones, so their order cannot matter."""
    changes: dict[str, Any] = field(default_factory=lambda: _ON)
    lora: bool = False
    ranks: int = 1
    counts_tokens: bool = True
    allowed: float = 0.03
    """The loss may differ from that of plain transformers by this share of how far it falls."""


CHECKS = (
    Row("no speed-ups", "small", _MIXED, _OFF, counts_tokens=False),
    Row("attention across documents", "small", _EVEN, _OFF),
    Row("chunked loss", "small", _EVEN, _OFF | {"trainer.chunked_loss": True}),
    Row("selective recomputation", "small", _EVEN, _OFF | {"model.activation_checkpointing": "selective"}),
    Row("all three, compiled", "small", _EVEN),
    Row("all three, in examples", "small", _MIXED, counts_tokens=False),
    Row("all three and FP8", "small", _EVEN, _FP8, allowed=0.1),
)
SPEEDS = (
    Row("1B in full", "1B", (2048,) * 4),
    Row("8B with LoRA", "8B", (2048,) * 2, lora=True),
    Row("8B, one rank of 8 under FSDP", "8B", (8192,), ranks=8),
    Row("8B, one rank of 8 under FSDP, FP8", "8B", (8192,), _FP8, ranks=8),
)


@dataclass
class Bench:
    folder: Path
    rehearses: bool
    has_failed: bool = False
    _plain: dict[Task, Any] = field(default_factory=dict)

    def check(self, row: Row) -> str:
        task = self._task(row, steps=8, rate=1e-3)
        ours, theirs = _apart(_ours, self._config(row, task), task, 1), self._plain_run(task)
        pairs = zip(ours["losses"], theirs["losses"], strict=True)
        error = max(abs(a - b) for a, b in pairs) / (theirs["losses"][0] - theirs["losses"][-1])
        verdict = ours["left_off"] or ("right" if 0 <= error <= row.allowed else "WRONG")
        self.has_failed |= verdict != "right"
        losses = f"{ours['losses'][-1]:.4f} | {theirs['losses'][-1]:.4f}"
        return f"{losses} | {error:.2%} | {'-' if self.rehearses else ours['waits']} | {verdict}"

    def speed(self, row: Row) -> str:
        task = self._task(row, steps=3 * _WARM_STEPS, rate=1e-5)
        stage = self._stage(row, task)
        assert stage.fit.estimate
        estimate = f"{stage.fit.estimate.total / 2**30:.1f}"
        if stage.fit.verdict == "overflow":
            return f"does not fit | | | {estimate} | | |"
        ours = _apart(_ours, self._config(row, task), task, _WARM_STEPS)
        self.has_failed |= bool(ours["left_off"])
        work = flops.training_flops(stage.model_config.read(), 1, 1, max(task.lengths), is_frozen=row.lora)
        peak = None if self.rehearses else flops.peak_flops(stage.context.instance.device_name)

        def cells(run: dict[str, Any]) -> str:
            share = f"{run['tokens_per_second'] * work / peak:.1%}" if peak else "-"
            return f"{run['tokens_per_second']:,.0f} | {share} | {run['peak_gib']:.1f}"

        try:
            theirs = self._plain_run(task)
            plain = cells(theirs) + (" (recomputing)" if theirs["recomputes"] else "")
        except torch.OutOfMemoryError:
            plain = "out of memory | |"
        return f"{cells(ours)} | {estimate} | {plain} {ours['left_off']}".rstrip()

    def why_skipped(self, row: Row) -> str | None:
        if row.changes.get("trainer.precision") != "fp8":
            return None
        if not self.rehearses and cuda.lacks_fp8(self._instance(row)):
            return "this GPU has no FP8"
        return None if importlib.util.find_spec("torchao") else "torchao is not installed"

    def _task(self, row: Row, steps: int, rate: float) -> Task:
        lengths = tuple(length // (_SHRINK if self.rehearses else 1) for length in row.lengths)
        model = self.folder / row.size
        if not model.exists():
            sizes = dict(zip(_FIELDS, _TINY if self.rehearses else _SIZES[row.size], strict=True))
            sizes["vocab_size"] = _TINY_VOCABULARY if self.rehearses else _VOCABULARY
            plain_transformers.describe(model, **sizes, tie_word_embeddings=row.size == "1B")
        vocabulary, draw = json.loads((model / "config.json").read_text())["vocab_size"], random.Random(0)
        examples = tuple((*(draw.randrange(2, vocabulary) for _ in range(n - 1)), 0) for n in lengths)
        return Task(model, examples, steps, rate, "cpu" if self.rehearses else "cuda", row.lora, row.ranks)

    def _instance(self, row: Row) -> Instance:
        if self.rehearses:
            return CPU
        gpu = torch.cuda.get_device_properties(0)
        return Instance("gpu", Device.GPU, row.ranks, gpu.name, device_memory_mib=gpu.total_memory >> 20)

    def _stage(self, row: Row, task: Task) -> Training:
        data = Path(tempfile.mkdtemp(dir=self.folder), "texts.jsonl")
        texts = (" ".join(f"w{token}" for token in example[:-1]) for example in task.examples * row.ranks)
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        tokens = sum(task.lengths)
        values = {
            "trainer.devices": row.ranks,
            "trainer.max_steps": task.steps,
            "trainer.precision": "bf16",
            "model.hf_model_name_or_path": str(task.model),
            "model.strategy": "fsdp" if row.ranks > 1 else "ddp",
            "model.max_context_width": max(*task.lengths, _LEAST_WIDTH // (_SHRINK if self.rehearses else 1)),
            "model.tokens_per_step": row.ranks * tokens if row.counts_tokens else None,
            "model.tokens_per_pass": tokens if row.counts_tokens else None,
            "model.train_batch_size": len(task.examples),
            "model.peft.peft_type": "lora" if row.lora else None,
            "model.optim.lr": task.rate,
            "model.optim.sched.name": "constant",
            "model.data.train_dir": str(data),
            "model.data.val_share": 0,
            "exp_manager.checkpoint_callback_params.save_top_k": 0,
        }
        context = Context("training", "recipes", self._instance(row), checks_names=False)
        return Training(with_values(TrainingSettings(), values | row.changes), context)

    def _config(self, row: Row, task: Task) -> dict[str, Any]:
        if not any(task.model.glob("*.safetensors")):
            _apart(plain_transformers.draw_weights, task.model, task.device)
        stage = self._stage(row, task)
        return dict(
            stage.job(Job("training", "", stage.context.instance, config=stage.settings.saved())).config
        )

    def _plain_run(self, task: Task) -> dict[str, Any]:
        if task not in self._plain:
            try:
                self._plain[task] = _apart(plain_transformers.train, task)
            except torch.OutOfMemoryError:
                self._plain[task] = _apart(plain_transformers.train, replace(task, recomputes=True))
        return dict(self._plain[task])


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it in a process of its own, which starts with an empty GPU and no compiled code in its memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), hide_unused_deepspeed) as process:
        return process.submit(function, *arguments).result()


class _OneOfMany(World):
    """Is rank 0 of a fake process group, whose other ranks would say the same."""

    def sum(self, *values: float) -> list[float]:
        return [value * self.size for value in values]

    def gather(self, value: Any) -> list[Any]:
        return [json.loads(json.dumps(value))] * self.size


def _ours(config: dict[str, Any], task: Task, log_every: int) -> dict[str, Any]:
    folder = Path(tempfile.mkdtemp(dir=task.model.parent))
    config["trainer"]["log_every_n_steps"] = log_every
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(stack.enter_context((folder / "log").open("w"))))
        # Nothing is published, so no room is needed for it.
        stack.enter_context(mock.patch.object(Session, "finish"))
        stack.enter_context(
            mock.patch.multiple(DiskSpace, before_loading=mock.DEFAULT, before_first_step=mock.DEFAULT)
        )
        if task.ranks > 1:
            world = _OneOfMany(0, task.ranks, 0, plain_transformers.join_fake_group(task))
            stack.enter_context(mock.patch.object(World, "join", return_value=world))
        waits = _count_waits(stack, task)
        supervised.train(StageRun(TrainingSettings.model_validate(config), folder))
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    lines = [line for line in lines if "loss" in line]
    speeds = [line["tokens_per_second"] for line in lines if line["step"] > _WARM_STEPS]
    log = (folder / "log").read_text().splitlines()
    return {
        "losses": [line["loss"] for line in lines],
        "tokens_per_second": statistics.median(speeds) / task.ranks,
        "peak_gib": lines[-1]["peak_memory_gib"],
        "left_off": "; ".join(line for line in log if "left off" in line or "goes on without" in line),
        "waits": sum("synchroniz" in str(warning.message) for warning in waits),
    }


def _count_waits(stack: ExitStack, task: Task) -> list[warnings.WarningMessage]:
    """Has PyTorch warn whenever the host waits for the GPU within the third step, and collects the warnings."""
    caught = stack.enter_context(warnings.catch_warnings(record=True))
    warnings.filterwarnings("always", ".*synchroniz")

    def switching(method: Any, mode: str) -> Any:
        def switched(session: Session, step: int, *rest: Any) -> Any:
            found = method(session, step, *rest)
            if step == 3 and task.device == "cuda":
                torch.cuda.set_sync_debug_mode(mode)
            return found

        return switched

    begin, end = switching(Session.begin_step, "warn"), switching(Session.end_step, "default")
    stack.enter_context(mock.patch.multiple(Session, begin_step=begin, end_step=end))
    return caught


def _table(bench: Bench, rows: list[Row], measure: Callable[[Row], str], *columns: str) -> Iterator[str]:
    if rows:
        yield f"\n| {' | '.join(columns)} |\n| --- |{' --: |' * (len(columns) - 1)}"
    for row in rows:
        try:
            why = bench.why_skipped(row)
            cells = f"skipped: {why}" if why else measure(row)
        except torch.OutOfMemoryError:
            cells = "out of memory"
        except Exception as error:
            print(error.__cause__ or error, file=sys.stderr)
            cells, bench.has_failed = f"FAILED: {type(error).__name__}", True
        yield f"| {row.name} | {cells} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if not options.rehearse and not (torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)):
        parser.error("there is no GPU with bf16 here. --rehearse runs the same steps on a CPU")
    checks, speeds = (
        [row for row in rows if not options.words or any(word in row.name for word in options.words)]
        for rows in (CHECKS, SPEEDS)
    )
    if not checks + speeds:
        parser.error(f"no row has such a word. They are: {'; '.join(row.name for row in CHECKS + SPEEDS)}")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    # The server does not get this script's path, so it finds our modules through the variable.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    multiprocessing.set_forkserver_preload(
        [supervised.__name__, Training.__module__, plain_transformers.__name__]
    )
    device = "a rehearsal on a CPU" if options.rehearse else torch.cuda.get_device_name(0)
    print(f"{device}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.rehearse)
        columns = ("Path", "Last loss", "Plain transformers", "Largest difference", "Waits a step", "Verdict")
        for line in _table(bench, checks, bench.check, *columns):
            print(line, flush=True)
        columns = ("Model", "Tokens/s", "MFU", "GiB", "`fit`, GiB", "Plain: tokens/s", "MFU", "GiB")
        for line in _table(bench, speeds, bench.speed, *columns):
            print(line, flush=True)
    return int(bench.has_failed)


if __name__ == "__main__":
    sys.exit(main())
