"""Finds the keys in which the saved configs of several runs differ. They may be of different releases."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from launcher.clusters.registry import CLUSTERS
from launcher.config.hyperpod import our_path
from launcher.config.keys import is_mapping
from launcher.config.saving import shown_config
from launcher.config.stage_names import Listed
from launcher.planning.schema import LaunchSettings
from launcher.runs.run import Run
from launcher.settings.base import EXTERNAL_KEY, INHERITS_KEY
from launcher.stages.base import ByFamily, any_class
from launcher.stages.registry import STAGES, entry_for, external_stage, feedback_stage
from validations.errors import UsageError
from validations.types import Settings

Key = tuple[str, ...]

_TYPED = re.compile(r"(?:^|\s)'?[+~]*([\w.]+)=")


def differences(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Returns each run's value of the keys that differ, without secrets."""
    configs = [_Saved.of(run) for run in runs]
    typed = {key for config in configs for key in config.typed}
    differing = []
    for key in dict.fromkeys(key for config in configs for key in config.values):
        was_typed = key in typed or any(key[:end] in typed for end in range(2, len(key)))
        # Another stage, back end or release has other keys. That is no difference, unless someone has set one.
        values = [c.values.get(key) for c in configs if key in c.values or was_typed or c.leaves_unset(key)]
        if any(value != values[0] for value in values) and not _is_a_label(key):
            differing.append(key)
    return [{".".join(key): config.values.get(key) for key in differing} for config in configs]


def _is_a_label(key: Key) -> bool:
    """Says whether a key only names or places a run, or says how it was launched."""
    return key[0] in ("base_results_dir", "sweep") or key[1:] in (("run", "name"), (INHERITS_KEY,))


@dataclass(frozen=True)
class _Saved:
    tree: Mapping[str, Any]
    values: Mapping[Key, Any]
    typed: Sequence[Key]

    @classmethod
    def of(cls, run: Run) -> "_Saved":
        file, commands = run.folder / "config.yaml", ""
        try:
            loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
            tree = shown_config(dict(yaml.load(file.read_text(encoding="utf-8"), loader)))
        except (OSError, TypeError, ValueError, yaml.YAMLError):
            # The parser's message would quote a line, which may hold a secret.
            raise UsageError(f"cannot read {file} as a config. Restore it, or leave that run out.") from None
        with suppress(OSError):
            commands = (run.folder / "launcher_cmd.log").read_text(encoding="utf-8", errors="replace")
        tree = json.loads(json.dumps(tree, default=str))
        return cls(
            tree, dict(_flat(tree)), [our_path(tuple(key.split("."))) for key in _TYPED.findall(commands)]
        )

    def leaves_unset(self, key: Key) -> bool:
        """Says whether this run could have had the key, and has not: as in `env_vars`, or below a null."""
        if any(key[:end] in self.values for end in range(1, len(key))):
            return True
        model, path = self._model(key[0]), key[1:]
        model, path = (model, path) if model else (LaunchSettings, key)
        return key[0] in self.tree and any(is_mapping(model, path[:end]) for end in range(1, len(path)))

    def _model(self, key: str) -> type[Settings] | None:
        if not isinstance(section := self.tree.get(key), dict):
            return None
        if key == "cluster":
            cluster = CLUSTERS.get(str(section.get("cluster_type")))
            return cluster.settings_model if cluster else None
        kinds = {entry.key: entry.kind for entry in map(Listed.parse, self.tree.get("stages") or ())}
        entry = STAGES.get(kinds[key]) if key in kinds else entry_for(key) if not kinds else None
        if kinds.get(key) == "training":
            entry = external_stage() if EXTERNAL_KEY in section else feedback_stage(section) or entry
        serves = (
            entry.classes.get(section.get("family", entry.default)) if isinstance(entry, ByFamily) else entry
        )
        return any_class(serves).settings_model if serves else None


def _flat(tree: Mapping[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, (*above, name))
        else:
            yield (*above, name), value
