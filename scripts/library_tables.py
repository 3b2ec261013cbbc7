"""Writes the tables of names that accelerate, transformers, TRL and PEFT take, from the installed versions.

A launch checks names against these tables, since importing the libraries takes seconds and they may be absent.
Run `python scripts/library_tables.py` after changing their versions in constraints.txt.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from launcher.settings.training import PEFT_CONFIGS
from validations.memory.model_types import READERS

STAGES = Path(__file__).parents[1] / "launcher/stages"
CHECKED_CHOICES = ("mixed_precision", "dynamo_mode", "fsdp_version")


def accelerate_flags() -> dict[str, Iterable[str]]:
    from accelerate.commands.launch import launch_command_parser

    # argparse has no public list of a parser's options.
    flags = {
        option[2:].replace("-", "_"): action
        for action in launch_command_parser()._actions
        for option in action.option_strings
        if option.startswith("--") and option != "--help"
    }
    return {
        "all": flags,
        "switches": [name for name, action in flags.items() if action.nargs == 0],
        "repeated": [name for name, action in flags.items() if "Append" in type(action).__name__],
        "true unless empty": [name for name, action in flags.items() if action.type is bool],
        **{f"choices of {name}": flags[name].choices for name in CHECKED_CHOICES},
    }


def library_names() -> dict[str, Iterable[str]]:
    import peft
    import transformers
    import trl
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
    from transformers.models.auto import modeling_auto
    from transformers.training_args import OptimizerNames

    classes = [transformers.TrainingArguments, trl.DPOConfig, trl.GRPOConfig]
    classes += [getattr(peft, name) for name in PEFT_CONFIGS.values()]
    configs = map(transformers.AutoConfig.for_model, READERS)
    # These configs turn the fields into others, and do not keep them.
    consumed = (
        "hybrid_override_pattern",
        "global_head_dim",
        "num_global_key_value_heads",
        "sliding_window_pattern",
    )
    return {
        **{cls.__name__: [field.name for field in dataclasses.fields(cls) if field.init] for cls in classes},
        "optimiser": ["adamw", *(name.value for name in OptimizerNames)],
        "classifier": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.keys(),
        "schedule": [name.value for name in transformers.SchedulerType],
        "attention": ["eager", *(name for name in ALL_ATTENTION_FUNCTIONS if name.isidentifier())],
        "model type": transformers.CONFIG_MAPPING.keys(),
        "config field": {
            name for config in configs for name in (*config.to_dict(), *config.attribute_map, *consumed)
        },
    }


TABLES = {
    STAGES / "launchers/accelerate_flags.json": accelerate_flags,
    STAGES / "training/library_names.json": library_names,
}


def as_json(table: Mapping[str, Iterable[str]]) -> str:
    lines = [f" {json.dumps(kind)}: {json.dumps(sorted(names))}" for kind, names in table.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    for file, make in TABLES.items():
        file.write_text(as_json(make()))
