"""Reads what earlier stages left in a run folder. Any of it may be absent: some back ends bring only inputs."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from launcher.agent import travelled
from launcher.agent.files import read_json
from launcher.agent.records import SELECTION_FILE
from launcher.settings.training import ModelSettings


@dataclass(frozen=True)
class PastStage:
    folder: Path

    @classmethod
    def that_made(cls, source: str | Path) -> "PastStage | None":
        """Returns the stage whose `output/`, `checkpoints/` or checkpoint `source` is, in this run or another."""
        path = Path(source)
        path = path.parent if path.parent.name == "checkpoints" else path
        made = path.is_absolute() and path.name in ("output", "checkpoints")
        return cls(path.parent) if made and (path.parent / "config.yaml").is_file() else None

    @cached_property
    def _settings(self) -> object:
        with suppress(OSError, ValueError, yaml.YAMLError):
            return yaml.safe_load((self.folder / "config.yaml").read_text(encoding="utf-8"))
        return None

    def setting(self, key: str) -> Any:
        """Returns the setting with this dotted key, or None if the stage has none."""
        value = self._settings
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    @property
    def trains(self) -> bool:
        return self.setting("trainer") is not None

    @property
    def converts(self) -> bool:
        return self.setting("merge_adapter") is not None

    @property
    def works_on_data(self) -> bool:
        """Says whether it filters or prepares records."""
        return self.setting("data") is not None and self.setting("model") is None

    @property
    def pretrains(self) -> bool:
        names = ("do_finetune", "hf_model_name_or_path", "fallback", "architecture")
        model = ModelSettings.model_construct(**{name: self.setting(f"model.{name}") for name in names})
        return self.trains and model.is_new

    def downloaded(self, what: str) -> str | None:
        """Returns where a `download` stage got its `model` or `dataset`."""
        return next(iter(self.setting(f"{what}.source") or ()), None)

    def earlier(self) -> list["PastStage"]:
        """Returns the stages that this one depends on, in the order in which they ran."""
        for stage in read_json(self.folder.parent / "run.json").get("stages", ()):
            if stage["name"] == self.folder.name:
                return [PastStage(self.folder.parent / name) for name in stage["depends_on"]]
        return []

    def model_taken(self) -> str | None:
        """Returns the model or adapter that the stage was given, by a path or by an earlier stage."""
        if self.pretrains or self.setting("model") is None or self.downloaded("model"):
            return None
        if named := self.setting("model.hf_model_name_or_path"):
            return str(named if Path(named).exists() else travelled.original(named))
        inputs = read_json(self.folder / "job.json").get("inputs", ())
        taken = next((found for found in inputs if found["kind"] in ("model", "adapter")), None)
        return str(self.folder.parent / taken["stage"] / taken["folder"]) if taken else None

    def last_figures(self) -> dict[str, float]:
        """Returns the newest value of each figure in metrics.jsonl, up to the step that was published."""
        figures: dict[str, float] = {}
        published = read_json(self.folder / SELECTION_FILE).get("published_step")
        with suppress(OSError), (self.folder / "metrics.jsonl").open(encoding="utf-8") as lines:
            for line in lines:
                with suppress(ValueError, AttributeError):  # A killed job can leave half a line.
                    found = {k: v for k, v in json.loads(line).items() if isinstance(v, int | float)}
                    if published is None or found.get("step", 0) <= published:
                        figures |= found
        return figures


def lineage(source: str | Path) -> list[PastStage]:
    """Returns the stages that `source` came through, newest first, as far as they can be followed."""
    stages: list[PastStage] = []
    stage = PastStage.that_made(source)
    while stage and stage not in stages:
        stages.append(stage)
        stage = PastStage.that_made(stage.model_taken() or "")
    return stages


def joined_prompts(source: str | Path) -> bool:
    """Says whether `source` was tuned by a release that gave prompts and completions no chat template."""
    trainer = next((stage for stage in lineage(source) if stage.trains), None)
    if trainer is None or "chat_template" in (trainer.setting("model.data") or {}):
        return False
    return not any(
        trainer.setting(f"{method}.apply_chat_template") for method in ("dpo", "grpo", "ppo", "rm")
    )
