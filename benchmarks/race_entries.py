"""The settings that each program can race with. An entry is a program and its options, such as `trl+bfd+compile`."""

import json
import sys
from pathlib import Path
from typing import Any

from contestant import ROOT, launched
from race_task import ROWS, WIDTH, Task

LLAMAFACTORY = ROOT / ".venv/llamafactory/bin/python"

_LEARNING_RATE = 5e-4
_ROWS = {"packing": True, "per_device_train_batch_size": ROWS}
_COMPILE = {"torch_compile": True}
OPTIONS: dict[str, dict[str, dict[str, Any]]] = {
    "ours": {
        "padded": {"model.data.packing": False},
        "rows": {"model.tokens_per_step": ROWS * WIDTH, "model.train_batch_size": None},
        "chunked": {"trainer.chunked_loss": True},
        "compile": {"trainer.compile": True},
    },
    "trl": {
        "padding_free": {"padding_free": True},
        "bfd": _ROWS | {"packing_strategy": "bfd", "pad_to_multiple_of": WIDTH},
        "wrapped": _ROWS | {"packing_strategy": "wrapped"},
        "compile": _COMPILE,
    },
    "llamafactory": {"packing": _ROWS, "neat_packing": _ROWS | {"neat_packing": True}, "compile": _COMPILE},
}
_LEAKING = {"wrapped", "packing"}
"""With these options, an example attends to those before it in its row, which is another loss."""


def is_known(entry: str) -> bool:
    program, *options = entry.split("+")
    return program in OPTIONS and set(options) <= set(OPTIONS[program])


def is_ours(entry: str) -> bool:
    return entry.split("+")[0] == "ours"


def isolates(entry: str) -> bool:
    return _LEAKING.isdisjoint(entry.split("+"))


def command_of(entry: str, task: Task, seed: int, llamafactory: Path = LLAMAFACTORY) -> list[object]:
    program, *options = entry.split("+")
    chosen = {key: value for option in options for key, value in OPTIONS[program][option].items()}
    if program == "ours":
        keys = _our_keys(task, seed) | chosen
        # This stage, with no config chosen, has nothing but the schema's defaults.
        words = (f"++fine_tuning.{key}={value}" for key, value in keys.items() if value is not None)
        return [*launched("stages=[fine_tuning]", *words)]
    if program == "trl":
        python, own = Path(sys.executable), {"max_length": WIDTH, "activation_checkpointing": False}
    else:
        python, own = llamafactory, {"cutoff_len": WIDTH, "disable_gradient_checkpointing": True}
    settings = json.dumps(_training_arguments(task, seed) | own | chosen)
    return [python, ROOT / f"benchmarks/plain_{program}.py", task.model, task.data, "output", settings]


def _our_keys(task: Task, seed: int) -> dict[str, object]:
    return {
        "model.hf_model_name_or_path": task.model,
        "model.data.train_dir": task.data,
        "model.data.val_share": 0,
        "model.max_context_width": WIDTH,
        "model.train_batch_size": task.batch_size,
        "model.optim.lr": _LEARNING_RATE,
        "model.seed": seed,
        "trainer.limit_val_batches": 0,
    }


def _training_arguments(task: Task, seed: int) -> dict[str, object]:
    """Returns our defaults in the peers' words, with nothing on that would only cost them time."""
    return {
        "use_cpu": True,
        "bf16": False,
        "num_train_epochs": 1,
        "per_device_train_batch_size": task.batch_size,
        "optim": "adamw_torch_fused",
        "learning_rate": _LEARNING_RATE,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.03,
        "seed": seed,
        "logging_steps": 10,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
