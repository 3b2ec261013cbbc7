"""Finds what a stage's config names on the hub, or at an address."""

from collections.abc import Iterator, Mapping
from typing import Any

from launcher.plan import HubItem, Job
from launcher.settings.data_source import is_hub_name
from launcher.settings.dotted import items
from launcher.settings.example_data import NO_TEMPLATE

_WEIGHT_KEYS = ("hf_model_name_or_path", "base_model_name_or_path")
_TOKENIZER_KEYS = ("name_or_path", "tokenizer", "chat_template")
_DATA_KEYS = ("train_dir", "val_dir", "path", "source")
_FREE_KEYS = ("architecture", "config_overrides", "args")


def named_by(job: Job) -> list[HubItem]:
    has_own_data = any(taken.name in ("data", "corpus") for taken in job.inputs)
    return list(dict.fromkeys(_named(job.config, "", has_own_data)))


def _named(section: Mapping[str, Any], key: str, has_own_data: bool) -> Iterator[HubItem]:
    skips_fallback = has_own_data or section.get("train_dir") or section.get("mixture")
    for name, value in section.items():
        if isinstance(value, dict):
            if name not in _FREE_KEYS and not (name == "fallback" and skips_fallback):
                yield from _named(value, name, has_own_data)
        elif name in (*_WEIGHT_KEYS, *_TOKENIZER_KEYS, *_DATA_KEYS):
            is_data = name in _DATA_KEYS and key != "model"
            is_drawn_anew = name in _TOKENIZER_KEYS or section.get("do_finetune") is False
            revision = None if name in ("tokenizer", "chat_template") else section.get("revision")
            for place in (str(one) for one in items(value) if one != NO_TEMPLATE):
                if is_hub_name(place) or "://" in place:
                    yield HubItem(
                        place, revision, "data" if is_data else "tokenizer" if is_drawn_anew else "weights"
                    )
