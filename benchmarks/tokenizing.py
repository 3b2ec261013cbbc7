"""The share of a training stage's tokenizing that only its own process can do, which limits what more cores gain.

python benchmarks/tokenizing.py [MEGABYTES]
"""

import json
import os
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers

from launcher.settings.base import with_values
from launcher.settings.training import TrainingSettings
from launcher.workloads import forked, models
from launcher.workloads.data.tokenizer import train_tokenizer
from launcher.workloads.stage_run import StageRun
from launcher.workloads.training.session import Session, choose_strategy
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.training_data import load_data
from launcher.workloads.training.world import World

_WORDS, _CHANCE = " ".join(topics.values()).split(), random.Random(0)


def _text(words: int) -> str:
    return " ".join(_CHANCE.choices(_WORDS, k=words))


RECORDS: dict[str, Callable[[], dict[str, Any]]] = {
    "documents of 400 words": lambda: {"text": _text(400)},
    "prompts and completions of 20 words each": lambda: {"prompt": _text(20), "completion": _text(20)},
    "chats of four turns of 50 words": lambda: {
        "messages": [{"role": role, "content": _text(50)} for role in ("user", "assistant") * 2]
    },
}


def seconds(folder: Path, tokenizer: Any, record: Callable[[], Any], megabytes: float) -> tuple[float, float]:
    """Returns the CPU seconds of this process, and of its workers."""
    folder.mkdir()
    with (data := folder / "data.jsonl").open("w") as file:
        while file.tell() < megabytes * 1e6:
            file.write(json.dumps(record()) + "\n")
    settings = with_values(TrainingSettings(), {"model.data.train_dir": str(data)})
    world = World(0, 1, 0, torch.device("cpu"))
    strategy = choose_strategy(settings.model, world, "fp32")
    session = Session(StageRun(settings, folder), world, strategy, None, None, {})
    start, before = StartingModel(session, None, transformers.LlamaConfig(), tokenizer=tokenizer), os.times()
    load_data(start)
    spent = [after - earlier for after, earlier in zip(os.times(), before, strict=True)]
    return sum(spent[:2]), sum(spent[2:4])


def main(megabytes: float) -> None:
    forked.SECONDS_ALONE = 0
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = models.load_tokenizer(train_tokenizer(topics.values(), 8192, Path(scratch, "tokenizer")))
        found = {
            name: seconds(Path(scratch, name), tokenizer, one, megabytes) for name, one in RECORDS.items()
        }
    print("| Records | CPU seconds | Of the stage's own process | Gain from any number of cores, at most |")
    print("| --- | --: | --: | --: |")
    for name, (own, others) in found.items():
        print(f"| {name} | {own + others:.1f} | {own / (own + others):.0%} | {(own + others) / own:.1f} |")


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 20)
