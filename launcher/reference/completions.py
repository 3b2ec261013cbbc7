"""Finds what can follow on a command line. A completion that ends in a space is a whole word."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from pydantic import BaseModel

from launcher.config.compose import Collection
from launcher.config.keys import fields_of, is_model, types_at
from launcher.config.results_folder import results_folder
from launcher.config.stage_names import read_stages
from launcher.hardware.catalogue import aws_instances
from launcher.planning.schema import LaunchSettings
from launcher.reference.sections import section_keys, values_of, variants_of
from launcher.settings.base import config_key
from launcher.stages.registry import STAGES
from validations.errors import UsageError

_FLAGS = (
    *("--cfg", "--config-dir", "--config-name", "--config-path"),
    *("--dry-run", "--help", "--multirun", "--resolve"),
)
_TAKE_A_PATH = ("--config-dir", "-cd", "--config-path", "-cp", "--results-dir", "--output", "-o")
_TAKE_KEYS = ("doctor", "fit", "on-nodes")
_TAKE_NO_RUN = ("completion", "recipes", "runs", "schema")


def completions(line: str, verbs: Sequence[str]) -> list[str]:
    """Returns the completions of `line`, which is what follows the program's name, up to the cursor."""
    before, _, word = line.rpartition(" ")
    try:
        earlier = shlex.split(before)
    except ValueError:
        return []  # within quotes
    found = _candidates(earlier, word, verbs)
    # A name that the shell would have to quote is left to be typed.
    return sorted({c for c in found if c.startswith(word) and re.fullmatch(r"[\w./+~=@,\[-]+ ?", c)})


def _candidates(earlier: Sequence[str], word: str, verbs: Sequence[str]) -> Iterable[str]:
    verb = earlier[0] if earlier and earlier[0] in verbs else None
    if earlier and earlier[-1] in _TAKE_A_PATH:
        return []
    if verb and verb not in _TAKE_KEYS:
        results = _results_dir(earlier)
        runs = [] if verb in _TAKE_NO_RUN else [*results.glob("*/run.json"), *results.glob("*/sweep.json")]
        return [f"{file.parent.name} " for file in runs]
    if word.startswith("-"):
        return [f"{flag} " for flag in _FLAGS]
    prefix = word[: len(word) - len(word.lstrip("+~"))]
    key, equals, value = word[len(prefix) :].partition("=")
    found = (f"{key}={v}" for v in _values(key, value, earlier)) if equals else _keys(key, earlier)
    return [*(prefix + candidate for candidate in found), *(f"{verb} " for verb in verbs if not earlier)]


def _given(words: Sequence[str], *names: str) -> Iterator[str]:
    """Yields the values of these options or keys, the last one first."""
    for index in reversed(range(len(words))):
        name, equals, value = words[index].lstrip("+").partition("=")
        if name in names:
            yield from [value] if equals else words[index + 1 : index + 2]


def _results_dir(earlier: Sequence[str]) -> Path:
    if given := next(_given(earlier, "--results-dir", "base_results_dir"), None):
        return Path(given).expanduser()
    try:
        return results_folder()
    except UsageError:  # The verb itself will say what is wrong with the site's file.
        return Path("results")


def _named(earlier: Sequence[str]) -> dict[str, str]:
    """Maps each stage that `stages` has named so far to the key of its class."""
    entries = re.findall(r"[\w@]+", next(_given(earlier, "stages"), ""))
    return {stage.name: stage.class_key for stage in read_stages(entries)[0] if stage.is_named}


def _collection(earlier: Sequence[str]) -> Collection:
    given = _given(earlier, "--config-dir", "-cd", "--config-path", "-cp")
    folders = (Path(text).expanduser() for text in given)
    return Collection(config_dirs=tuple(folder for folder in folders if folder.is_dir()))


def _types(path: Sequence[str], earlier: Sequence[str]) -> list[object]:
    """Returns the types that can lie under a key, narrowed by the back end or family that has been chosen."""
    if not path or (key := _named(earlier).get(path[0], path[0])) not in section_keys():
        return types_at(LaunchSettings, path)
    choices = chain(_given(earlier, path[0], f"{key}@{path[0]}"), _given(earlier, key))
    variants, chosen = variants_of(key), next(choices, "").partition("/")[0]
    models = [model for model, names in variants.items() if chosen in names] or list(variants)
    return [found for model in models for found in types_at(model, path[1:])]


def _keys(typed: str, earlier: Sequence[str]) -> Iterator[str]:
    """Yields the keys at the level that is being typed."""
    *path, _ = typed.split(".")
    if not path:
        yield "pipeline="
        sources = _collection(earlier).sources
        named = _named(earlier)
        for key in (*section_keys(), *named):
            yield f"{key}."
            if any(source.is_group(named.get(key, key)) for source in sources):
                yield f"{key}="
    for model in _types(path, earlier):
        if isinstance(model, type) and issubclass(model, BaseModel):
            for name in fields_of(model):
                below = types_at(model, [name])
                has_keys = any(is_model(t) or getattr(t, "__origin__", None) is dict for t in below)
                yield ".".join([*path, name]) + ("." if has_keys else "=")


def _values(key: str, typed: str, earlier: Sequence[str]) -> list[str]:
    if key == "stages":
        listed = typed[: max(typed.rfind(","), typed.rfind("[")) + 1]
        return [listed + name for name in STAGES.names()]
    group = config_key(key.partition("@")[0]) if "@" in key else _named(earlier).get(key, key)
    if group == "pipeline" or group in section_keys():
        values = _collection(earlier).choices(group)
    elif key.endswith("instance_type"):
        values = ["cpu", *aws_instances()]
    else:
        types = _types(key.split("."), earlier)
        values = [value for t in types for value in (["true", "false"] if t is bool else values_of(t))]
    return [f"{value} " for value in values]
