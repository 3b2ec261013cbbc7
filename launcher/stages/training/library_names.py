"""Checks the names that a recipe hands on to transformers, TRL and PEFT, without importing those.

scripts/library_tables.py generates library_names.json from the versions in constraints.txt.
"""

import difflib
import json
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from launcher.settings.training import (
    ALL_LINEAR,
    LOW_RANK_METHODS,
    PEFT_CONFIGS,
    ModelSettings,
    PeftSettings,
    TrainingSettings,
)
from validations.errors import Fault, suggest
from validations.memory.architecture import Architecture
from validations.memory.model_types import READERS
from validations.model_config import TEXT

_NEAR = 0.88
# Heads, embeddings and routers, which the memory estimate does not list by name.
_OTHER_LAYERS = re.compile(
    r"(lm_)?head|embed_(tokens|in|out)|\w*embeddings|w[tp]e|shared|score|decoder|gate|router|proj"
)


@cache
def _known() -> dict[str, list[str]]:
    return dict(json.loads(pkgutil.get_data("launcher.stages.training", "library_names.json") or ""))


def check_names(settings: TrainingSettings, arguments_class: str | None) -> Iterator[Fault]:
    """Checks `trainer.args` against `arguments_class`, and other names. The faults' keys are relative to the stage."""
    model = settings.model
    passed_on = (
        ("trainer.args", settings.trainer.args, arguments_class),
        ("model.peft.args", model.peft.args, PEFT_CONFIGS.get(model.peft.peft_type)),
    )
    for key, arguments, kind in passed_on:
        for name in arguments:
            if kind and name not in _known()[kind]:
                yield Fault(f"{key}.{name}", f"{kind} has no such field", _cure(name, kind))
    attention = model.attn_implementation
    chosen = (
        ("model.optim.name", model.optim.name, "optimiser"),
        ("model.optim.sched.name", model.optim.sched.name, "schedule"),
        # With a slash it names a kernel on the hub.
        ("model.attn_implementation", None if "/" in (attention or "") else attention, "attention"),
    )
    for key, value, kind in chosen:
        if value and value not in _known()[kind]:
            yield Fault(key, f"transformers has no such {kind}", _cure(value, kind), value)


def check_config_names(model: ModelSettings, config: Mapping[str, Any]) -> Iterator[Fault]:
    """Refuses near misses among the fields of the model's config. Any other passes, as it does in transformers."""
    own = {"config_overrides": model.config_overrides}
    kind = config.get("model_type")
    if model.is_new and not model.hf_model_name_or_path:
        own["architecture"] = model.architecture
        if kind and kind not in _known()["model type"]:
            cure = _cure(str(kind), "model type")
            yield Fault("model.architecture.model_type", "transformers has no such model", cure, kind)
    for key, given in list(own.items()):
        if isinstance(given.get(TEXT), Mapping):
            own[f"{key}.{TEXT}"] = given[TEXT]
    fields = _known()["config field"]
    for key, given in own.items() if isinstance(kind, str) and kind in READERS else ():
        for name in given:
            if name not in fields and difflib.get_close_matches(name, fields, n=1, cutoff=_NEAR):
                cure = _cure(name, "config field")
                yield Fault(f"model.{key}.{name}", "the config has no such field", cure)


def lacks_classifier(config: Mapping[str, Any]) -> bool:
    """Returns whether transformers knows this type of model, and has no head for it that scores a text."""
    kind = config.get("model_type")
    return kind in _known()["model type"] and kind not in _known()["classifier"] and "auto_map" not in config


def check_target_modules(peft: PeftSettings, read: Callable[[], Architecture | None]) -> Iterator[Fault]:
    """Checks the targets against the model that `read` returns, if it is known here. The job checks them again."""
    model = read() if peft.target_modules else None
    layers = {linear.name: linear.takes_adapters for _, linear in model.linears()} if model else {}
    for target in peft.target_modules if layers else ():
        name = target.rpartition(".")[2]
        if name in layers and not layers[name] and peft.peft_type in LOW_RANK_METHODS:
            problem = f"PEFT cannot adapt this model's {name}, whose weight a kernel reads directly"
            yield Fault("model.peft.target_modules", problem, "Remove it")
        elif name not in layers and target != ALL_LINEAR and not _OTHER_LAYERS.fullmatch(name):
            cure = f"{suggest(name, layers)} If the model has such a layer, add skip_checks=names".strip()
            yield Fault("model.peft.target_modules", f"no linear layer is named {name}", cure)


def _cure(name: str, kind: str) -> str:
    other_version = "If the job has another version of the library, add skip_checks=names"
    return f"{suggest(name, _known()[kind])} {other_version}".strip()
