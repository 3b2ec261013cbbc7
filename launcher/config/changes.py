"""Compares two saved configs of one run, and refuses the changes that would spoil the work it has done."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config.overrides import Override
from launcher.planning.schema import Config
from launcher.settings.dotted import is_under
from validations.errors import Fault

_FIXED_FOR_A_RUN = (
    *("stages", "schedule", "from_run", "reuse", "base_results_dir", "cluster.cluster_type"),
    *("git.repo_url_or_path", "git.branch", "git.commit"),
)
_NEW_RUN = "Leave it as it was, or launch a new run"


@dataclass(frozen=True)
class Change:
    key: str
    old: object
    new: object

    def is_under(self, *keys: str) -> bool:
        return is_under(self.key, keys)

    def fault(self, why: str, cure: str = _NEW_RUN) -> Fault:
        return Fault(self.key, f"was {self.old!r}, and {why}", cure, self.new)


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def changes(old: Mapping[str, Any], new: Mapping[str, Any], typed: Sequence[Override]) -> list[Change]:
    """Returns the keys that differ. One that a later release added counts only if the user has set it."""
    before, after = dict(_flat(old)), dict(_flat(new))
    found = (Change(key, before.get(key), after.get(key)) for key in before | after)
    return [c for c in found if c.old != c.new and (c.key in before or c.is_under(*(o.key for o in typed)))]


def refused_changes(
    found: Iterable[Change], config: Config, finished: Collection[str], with_checkpoints: Collection[str]
) -> Iterator[Fault]:
    places = [f"cluster.{key}" for key in config.cluster.fixed_keys]
    for change in found:
        if change.is_under(
            *_FIXED_FOR_A_RUN,
            *places,
            *(f"{stage.key}.{key}" for stage in config.stages for key in ("run.name", "needs")),
        ):
            yield change.fault("cannot change within a run")
            continue
        for stage in (stage for stage in config.stages if change.is_under(stage.key)):
            if stage.name in finished and not change.is_under(f"{stage.key}.run"):
                yield change.fault(f"{stage.name} has finished with that")
            elif stage.name in with_checkpoints and change.is_under(
                *(f"{stage.key}.{key}" for key in stage.settings.fixed_by_checkpoints)
            ):
                yield change.fault(f"the checkpoints of {stage.name} were made with that")
