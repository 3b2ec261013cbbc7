"""Checks the names that a recipe hands on to transformers, TRL and PEFT, without importing those.

library_names.json lists what the versions in constraints.txt take. tests/stages/test_library_names.py rewrites it.
"""

import json
import pkgutil
from collections.abc import Iterator
from functools import cache

from launcher.stages.training_settings import LOW_RANK_METHODS, Method, TrainingSettings
from validations.errors import Fault, suggest

FILE = "library_names.json"
PEFT_CONFIGS: dict[Method | None, str] = {
    **dict.fromkeys(LOW_RANK_METHODS, "LoraConfig"),
    "ia3": "IA3Config",
    "prefix_tuning": "PrefixTuningConfig",
    "p_tuning": "PromptEncoderConfig",
    "prompt_tuning": "PromptTuningConfig",
}


@cache
def _known() -> dict[str, list[str]]:
    return dict(json.loads(pkgutil.get_data("launcher.stages", FILE) or ""))


def check_names(settings: TrainingSettings, arguments_class: str | None) -> Iterator[Fault]:
    """`arguments_class` takes `trainer.args`. Keys here are relative to the stage's."""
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


def _cure(name: str, kind: str) -> str:
    other_version = "If the job has another version of the library, add skip_checks=names"
    return f"{suggest(name, _known()[kind])} {other_version}".strip()
