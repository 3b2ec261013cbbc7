"""The ranks' host memory from start through resume to output/, and the start of a 405B model. See docs/benchmarks.md.

python benchmarks/start.py [405b] [drawn] [read]
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from launch import ROOT

sys.path.insert(0, str(ROOT))

RANKS = 4
MODEL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
MODEL |= {"num_key_value_heads": 16, "initializer_range": 0.02}
TRAINING = ["trainer.max_steps=3", "trainer.limit_val_batches=0", "trainer.log_every_n_steps=1"]
TRAINING += [
    f"trainer.devices={RANKS}",
    "model.strategy=fsdp",
    "model.train_batch_size=1",
    "model.optim.lr=1e-4",
]
TRAINING += ["model.max_context_width=16", "model.data.val_share=0.001"]
GIB = 2**30

Peaks = dict[int, int]


def launcher(*arguments: object) -> list[str]:
    return [sys.executable, str(ROOT / "main.py"), *map(str, arguments)]


def watched(command: list[str], folder: Path, field: str, until: Callable[[], bool] = bool) -> Peaks:
    """Returns each rank's largest `field` of /proc/PID/status. The run is cancelled once `until` holds."""
    peaks: Peaks = {}
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    launch, cancel = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment), None
    while launch.poll() is None:
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError, KeyError):
                own = process.environ()
                if own["LAUNCHER_STAGE_DIR"].startswith(str(folder)) and (
                    "RANK" in own or field == "RssAnon"
                ):
                    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                    size = int(dict(line.split(":", 1) for line in lines)[field].split()[0]) * 1024
                    rank = int(own.get("RANK", 0))
                    peaks[rank] = max(peaks.get(rank, 0), size)
        if not cancel and until():
            cancel = subprocess.Popen(launcher("cancel", run_in(folder)), stdout=subprocess.DEVNULL)
        time.sleep(0.1)
    if cancel.wait() if cancel else launch.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return peaks


def run_in(folder: Path) -> Path:
    return next(folder.glob("*/run.json")).parent


def through_a_resume(folder: Path, *overrides: str) -> Peaks:
    def has_begun() -> bool:
        return any('"loss"' in file.read_text() for file in folder.glob("*/training/metrics.jsonl"))

    keys = ["recipes=tiny/pretrain", *(f"recipes.{one}" for one in (*TRAINING, *overrides))]
    first = watched(launcher(*keys, f"base_results_dir={folder}"), folder, "VmHWM", has_begun)
    stage = run_in(folder) / "training"
    if not any(stage.glob("checkpoints/checkpoint-*")) or (stage / "output/config.json").exists():
        raise SystemExit("the run was not stopped halfway with a checkpoint")
    second = watched(launcher("resume", stage.parent), folder, "VmHWM")
    return {rank: max(first[rank], second[rank]) for rank in range(RANKS)}


def memory(*, reads: bool = False) -> None:
    """The weights are drawn, or if it `reads` come from a model that plain transformers has stored in bf16."""
    with tempfile.TemporaryDirectory() as scratch:
        tiny, large, export = (Path(scratch, name) for name in ("tiny", "large", "export"))
        keys = ["recipes=tiny/pretrain", *(f"recipes.{one}" for one in TRAINING)]
        interpreter = min(watched(launcher(*keys, f"base_results_dir={tiny}"), tiny, "VmHWM").values())
        model = [f"model.architecture.{key}={value}" for key, value in MODEL.items()]
        if reads:
            model = [f"model.hf_model_name_or_path={stored(run_in(tiny) / 'training/output')}"]
        peaks = through_a_resume(large, *model)
        stage, most = run_in(large) / "training", max(peaks.values())
        parameters = json.loads((stage / "ranks.json").read_text())["parameters"]
        share, each = 16 * parameters / RANKS, ", ".join(f"{peak / GIB:.2f}" for peak in peaks.values())
        print(
            f"{parameters:,} parameters: a share is {share / GIB:.2f} GiB, the interpreter {interpreter / GIB:.2f}"
        )
        print(f"peaks of {each} GiB; the largest is {most / min(peaks.values()):.3f} times the smallest")
        print(f"and {(most - interpreter) / share:.3f} shares besides the interpreter", flush=True)
        source = f"export.model.hf_model_name_or_path={stage / 'checkpoints'}"
        found = watched(launcher("stages=[export]", source, f"base_results_dir={export}"), export, "RssAnon")
        print(f"exporting the checkpoint takes {found[0] / GIB:.2f} GiB that are not mapped from files")


def stored(folder: Path) -> Path:
    """Replaces a tiny model with one of the full size, and keeps its tokenizer."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, **MODEL, head_dim=64)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    (folder / "provenance.json").unlink()
    return folder


def start_405b() -> None:
    """Only the process group is fake. Rank 0 really draws its part."""
    import torch

    from benchmarks.fake_step import one_word_tokenizer, process_group
    from benchmarks.memory import stage_of
    from launcher.plan import Job
    from launcher.workloads.stage_run import StageRun
    from launcher.workloads.training.session import Session, choose_strategy
    from launcher.workloads.training.starting_model import StartingModel, new_config
    from launcher.workloads.training.world import World

    stage = stage_of("llama3/405b_pretrain nodes=64 devices=8 strategy=fsdp shards=512")
    job = stage.job(Job("training", "", stage.context.instance, config=stage.settings.saved()))
    settings, world = stage.settings_model.model_validate(job.config), World(0, 512, 0, torch.device("cpu"))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, process_group(world.size):
        strategy = choose_strategy(settings.model, world, "bf16")
        session = Session(StageRun(settings, Path(folder)), world, strategy, None, None, {})
        start = StartingModel(session, "llama3/405b", new_config(settings.model))
        model = start.build(one_word_tokenizer())
        torch.optim.AdamW(model.parameters())
        seconds = time.time() - psutil.Process().create_time()
        own, whole = strategy.parameter_counts(model)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB
    print(
        f"rank 0 holds {own:,} of {whole:,} parameters after {seconds:.1f} s, with a peak of {peak:.1f} GiB"
    )


if __name__ == "__main__":
    # This goes first, since its time counts from the start of the process.
    for name, benchmark in {"405b": start_405b, "drawn": memory, "read": lambda: memory(reads=True)}.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            benchmark()
