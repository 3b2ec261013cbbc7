"""The config and the command line as they are saved with a run: whole, reusable, and free of secrets."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from launcher.config.scalars import map_leaves
from launcher.config.schema import Config
from launcher.stages.registry import SCRIPT_KEY
from validations.secrets import Secret, is_secret_key, is_secret_name
from validations.types import Spelled


def saved_config(config: Config) -> dict[str, Any]:
    """Every key with its value. As a primary config, this launches the same run again."""
    tree = config.launch.model_dump(mode="json", by_alias=True, exclude={"dry_run", "json_output"})
    tree["env_vars"] = config.launch.plain_env | {s.variable: s.reference for s in config.launch.secret_env}
    tree["stages"] = None if config.stages[0].key == SCRIPT_KEY else [stage.name for stage in config.stages]
    tree["cluster"] = {"cluster_type": config.cluster_name} | config.cluster.settings.saved()
    for stage in config.stages:
        tree[stage.key] = ({"family": stage.family} if stage.family else {}) | stage.settings.saved()
    if "${" not in repr(tree):
        return tree
    references = {secret.reference for secret in config.secrets()}
    escaped: dict[str, Any] = map_leaves(tree, lambda leaf: leaf if leaf in references else _escape(leaf))
    return escaped


def shown_config(tree: Any, key: str = "") -> Any:
    """A config that has not been validated, fit to print."""
    if isinstance(tree, dict):
        return {name: shown_config(child, f"{key}.{name}".lstrip(".")) for name, child in tree.items()}
    if tree and holds_a_secret(key) and "${oc.env:" not in str(tree):
        return "***"
    return map_leaves(tree, lambda leaf: _shown(leaf, key))


def _shown(leaf: object, key: str) -> object:
    is_text = key.startswith("env_vars.") or key.endswith(("script_args", "name"))
    return (str(leaf) if is_text else leaf.value) if isinstance(leaf, Spelled) else leaf


def _escape(leaf: object) -> object:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", leaf) if isinstance(leaf, str) else leaf


def saved_command(command: Sequence[str], secrets: Sequence[Secret]) -> str:
    """The command line, with `${oc.env:NAME}` in place of each secret."""
    words = []
    for word in command:
        key, equals, text = word.partition("=")
        for secret in sorted(secrets, key=lambda secret: -len(secret.value)):
            # A short value such as `1` is hidden only where it stands as the secret.
            if secret.is_distinctive or is_secret_name(word.rpartition(secret.value)[0].rpartition(".")[2]):
                text = text.replace(secret.value, secret.reference)
        # This also covers a value that a later override replaced, or that quoting disguised.
        name = key.rpartition(".")[2].lstrip("+")
        if text and "${oc.env:" not in text and holds_a_secret(key):
            text = f"${{oc.env:{name.upper()}}}"
        words.append(key + equals + text)
    return shlex.join(words)


def holds_a_secret(key: str) -> bool:
    section, _, name = key.lstrip("+").partition(".")
    return is_secret_name(name) if section == "env_vars" else is_secret_key(key.rpartition(".")[2])
