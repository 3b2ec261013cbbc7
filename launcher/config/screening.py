"""Looks for secrets in every key. One that no variable carries would be written to the run's files, and is refused."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.planning.schema import Config
from launcher.settings.base import EXTERNAL_KEY, SCRIPT_KEY
from launcher.settings.dotted import is_under, items
from validations import signed_urls
from validations.errors import Fault
from validations.secret_forms import (
    SIGNED_URL,
    environment_secrets,
    find_secrets,
    is_secret_name,
    is_secret_value,
)
from validations.types import spell

_DATA_KEYS = frozenset({"train_dir", "val_dir", "fallback", "path", "source"})
_NO_DATA_OF_OURS = frozenset({"cluster", "env_vars", "node_setup", SCRIPT_KEY})
_SHELL_KEYS = ("pre_script", "post_script", "node_setup")

KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class Leak:
    """Describes a secret that stands in clear under a key."""

    key: str
    what: str

    def fault(self) -> Fault:
        return Fault(
            self.key,
            f"holds a secret ({self.what}), which would stand in the run's files",
            f"{self._cure()}. If it is no secret, add not_secret={self.key}",
        )

    def warning(self) -> str:
        return (
            f"{self.key} holds a secret ({self.what}), which has stood in this run's files since its launch. "
            "Revoke it when the run is over."
        )

    def _cure(self) -> str:
        named = re.fullmatch(r"the value of (\$?)(\S+)", self.what)
        name = re.sub(r"\W", "_", named[2].strip("-")).upper() if named else "MY_SECRET"
        if named and not named[1]:
            name = "HF_TOKEN" if re.search(r"(HUB|HF|HUGGINGFACE)_(\w+_)?TOKEN$", name) else name
        if not is_secret_name(name):
            name += "_SECRET"
        given = f"'env_vars.{name}=${{oc.env:{name}}}' with {name} exported"
        if self.key.startswith("git."):
            return "Move it to git.token"
        if self.key.startswith(_SHELL_KEYS):
            return f'Pass {given}, and write "${name}" in the line'
        if self.key.endswith("script_args"):
            return (
                f"Every user of a node can also see a program's arguments. Pass {given}, and have the script "
                f'read os.environ["{name}"]'
            )
        if self.key.startswith("cluster.pod_patch"):
            return f"Set it in env_vars, as {given}, or refer to a Secret with valueFrom"
        if self.key.startswith("container"):
            return "Log in to the registry on the cluster, or name a Secret in cluster.image_pull_secrets"
        if self.what == SIGNED_URL:
            return "Only the address of a data file or a download may be signed. Use one that needs no secret"
        return f"Remove it, and pass {given}: the job finds it in that variable"


def leaks_in(config: Config, with_cluster: bool = True) -> list[Leak]:
    launch = config.launch
    sections = {stage.key: stage.settings.saved() for stage in config.stages}
    if with_cluster:
        sections["cluster"] = config.cluster.settings.saved()
    # A variable that holds a secret is carried as one.
    tree = launch.model_dump(mode="json", by_alias=True, exclude={"env_vars", "not_secret"}) | sections
    found = _search(tree, (), environment_secrets())
    return [leak for leak in dict.fromkeys(found) if not is_under(leak.key, launch.not_secret)]


def _search(tree: Any, path: KeyPath, known: tuple[tuple[str, str], ...], name: str = "") -> Iterator[Leak]:
    """Yields the leaks under their settable keys, without indices. A list's item is named by the flag before it."""
    if isinstance(tree, dict):
        if sets_secret_variable(tree):
            yield Leak(_shown_key(path), f"the value of {tree['name']}")
        for key, child in tree.items():
            if child and child is not True:
                yield from _search(child, (*path, str(key)), known, str(key))
            # `{--token=x: null}` is an argument too.
            if not str(key).isidentifier():
                yield from _search(str(key), path, known)
    elif isinstance(tree, list):
        for before, child in zip([None, *tree], tree, strict=False):
            yield from _search(child, path, known, flag_before(before, child) or name)
    elif isinstance(tree, str | int):
        if is_secret_under(path, name, spell(tree)):
            yield Leak(_shown_key(path), f"the value of {name}")
        elif isinstance(tree, str) and (found := find_secrets(tree, known)):
            yield Leak(_shown_key(path), found[0].what)


def sets_secret_variable(entry: Mapping[Any, Any]) -> bool:
    """Returns whether this is a secret as Kubernetes writes a variable: `{name: HF_TOKEN, value: ...}`."""
    name = entry.get("name")
    return isinstance(name, str) and name.isidentifier() and bool(entry.get("value")) and is_secret_name(name)


def is_secret_under(path: KeyPath, name: str, value: str) -> bool:
    # What Kubernetes and SageMaker call a secret or a key is the name of one.
    names_an_object = path[:1] == ("cluster",) and re.search(r"secret$|^key$", name, re.IGNORECASE)
    return not names_an_object and is_secret_value(name.rpartition(".")[2], value)


def _shown_key(path: KeyPath) -> str:
    return ".".join(path[: path.index("script_args") + 1] if "script_args" in path else path)


def overlaps(key: str, typed: Iterable[str]) -> bool:
    """Returns whether one of the typed keys sets this key, or a part of it."""
    return any(is_under(key, [other]) or is_under(other, [key]) for other in typed)


def flag_before(before: object, item: object) -> str | None:
    is_value = isinstance(item, str | int) and not str(item).startswith("-")
    return before if is_value and isinstance(before, str) and re.fullmatch(r"--?[\w.-]+", before) else None


def carry_signed_urls(tree: dict[str, Any], renewed: Sequence[str] | None = None) -> list[Fault]:
    """Moves each signed address of data into a secret variable, in place.

    At a resume, `renewed` has the keys that were typed. Any other signed address is one that the run has stored.
    """
    given = tree.get("env_vars") or {}
    if not isinstance(given, dict):
        return []
    exempt = list(map(str, items(tree.get("not_secret"))))
    faults = []
    # Signed ones first: one that is typed anew also serves the other keys that name the same file.
    for holder, slot, key in sorted(_addresses(tree), key=lambda at: not signed_urls.is_signed(at[0][at[1]])):
        url = holder[slot]
        is_new = renewed is None or overlaps(key, renewed)
        if is_new and signed_urls.is_signed(url) and not is_under(key, exempt):
            holder[slot] = signed_urls.stored(url)
            given[signed_urls.variable_of(holder[slot])] = url
        elif (variable := signed_urls.variable_of(url)) and not given.get(variable):
            given[variable] = os.environ.get(variable)
            if not given[variable]:
                problem = "was given as a signed URL, and a run stores no signature"
                cure = f"Give the URL again as {key}=..., or export it as {variable}"
                faults.append(Fault(key, problem, cure))
    if given:
        tree["env_vars"] = given
    return faults


def _addresses(tree: Mapping[str, Any]) -> Iterator[tuple[Any, Any, str]]:
    """Yields each URL that our own readers open, as the list or section that holds it, its slot, and its key."""
    for key, section in tree.items():
        if isinstance(section, dict) and key not in _NO_DATA_OF_OURS and not section.get(EXTERNAL_KEY):
            yield from _addresses_under(section, (key,))


def _addresses_under(node: dict[Any, Any] | list[Any], path: KeyPath) -> Iterator[tuple[Any, Any, str]]:
    for slot, child in node.items() if isinstance(node, dict) else enumerate(node):
        below = (*path, str(slot)) if isinstance(node, dict) else path
        if isinstance(child, dict | list):
            yield from _addresses_under(child, below)
        elif isinstance(child, str) and child.startswith(("http://", "https://")) and below[-1] in _DATA_KEYS:
            yield node, slot, ".".join(below)
