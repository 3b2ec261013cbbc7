"""Prepares the config and the command line to be saved with a run or shown: whole, reusable, and free of secrets."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

import yaml

from launcher.config.screening import flag_before, is_secret_under, sets_secret_variable
from launcher.config.stage_names import Listed
from launcher.planning.receivers import is_address
from launcher.planning.schema import Config
from launcher.rendering import to_yaml
from launcher.settings.base import INHERITS_KEY, SCRIPT_KEY
from launcher.settings.dotted import map_leaves
from validations import signed_urls
from validations.secret_forms import HIDDEN, is_secret_name, redact
from validations.secrets import Secret
from validations.types import Spelled, spell


def saved_config(config: Config) -> dict[str, Any]:
    """Returns every key with its value. Used as a primary config, the result launches the same run again."""
    tree = config.launch.model_dump(mode="json", by_alias=True, exclude={"dry_run", "json_output"})
    # The address of signed data names its own variable, and a resume may bring that address anew.
    carried = (s for s in config.launch.secret_env if not s.variable.startswith(signed_urls.VARIABLE_PREFIX))
    tree["env_vars"] = config.launch.plain_env | {secret.variable: secret.reference for secret in carried}
    listed = [Listed(stage.kind or stage.name, stage.name) for stage in config.stages]
    tree["stages"] = None if config.stages[0].key == SCRIPT_KEY else list(map(str, listed))
    tree["cluster"] = {"cluster_type": config.cluster_name} | config.cluster.settings.saved()
    for stage, entry in zip(config.stages, listed, strict=True):
        tree[stage.key] = ({"family": stage.family} if stage.family else {}) | stage.settings.saved()
        if entry.is_named and stage.key != SCRIPT_KEY:
            tree[stage.key][INHERITS_KEY] = False
    if "${" not in repr(tree):
        return tree
    references = {secret.reference for secret in config.secrets()}
    escaped: dict[str, Any] = map_leaves(tree, lambda leaf: leaf if leaf in references else _escape(leaf))
    return escaped


def shown_config(tree: Any, key: str = "", flag: str | None = None) -> Any:
    """Hides the secrets in a config that is not validated. `flag` is the item before this one in a list."""
    if isinstance(tree, dict) and sets_secret_variable(tree):
        return {**tree, "value": HIDDEN}
    if isinstance(tree, dict):
        return {
            redact(name) if isinstance(name, str) else name: shown_config(child, f"{key}.{name}".lstrip("."))
            for name, child in tree.items()
        }
    if isinstance(tree, list):
        pairs = zip([None, *tree], tree, strict=False)
        return [shown_config(child, key, flag_before(before, child)) for before, child in pairs]
    if not tree or re.fullmatch(r"\$\{oc\.env:\w+\}", str(tree)):
        return _shown(tree, key)
    path = tuple(key.split("."))
    if path[0] == "notify":
        return tree if is_address(str(tree)) else HIDDEN
    is_switch = isinstance(tree, bool)
    if (holds_a_secret(key) and not is_switch) or is_secret_under(path, flag or path[-1], spell(tree)):
        return HIDDEN
    shown = _shown(tree, key)
    return redact(shown) if isinstance(shown, str) else shown


def shown_yaml(text: str) -> str:
    """Hides the secrets in a stored config, since a run of an earlier release may hold one in clear."""
    try:
        tree = yaml.safe_load(text)
    except yaml.YAMLError:
        return redact(text)
    shown = shown_config(tree)
    return text if shown == tree else to_yaml(shown)


def _shown(leaf: object, key: str) -> object:
    is_text = key.startswith("env_vars.") or key.endswith(("script_args", "name"))
    return (str(leaf) if is_text else leaf.value) if isinstance(leaf, Spelled) else leaf


def _escape(leaf: object) -> object:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", leaf) if isinstance(leaf, str) else leaf


def saved_command(command: Sequence[str], secrets: Sequence[Secret]) -> str:
    """Returns the command line with `${oc.env:NAME}` in place of each secret."""
    return shlex.join(saved_word(word, secrets) for word in command)


def shown_commands(log: str) -> str:
    """Hides the secrets in a stored command log, since a run of an earlier release may hold one in clear."""
    try:
        return "\n".join(saved_command(shlex.split(line), ()) for line in log.splitlines())
    except ValueError:  # a quoted value of several lines
        return redact(log)


def saved_word(word: str, secrets: Sequence[Secret] = ()) -> str:
    """Returns one override without its secrets."""
    key, equals, text = word.partition("=")
    for secret in sorted(secrets, key=lambda secret: -len(secret.value)):
        # A short value such as `1` is hidden only where it stands as the secret.
        if secret.is_distinctive or is_secret_name(word.rpartition(secret.value)[0].rpartition(".")[2]):
            text = text.replace(secret.value, secret.reference)
    # This also covers a value that a later override replaced, or that quoting disguised.
    if re.match(r"[+~]*notify\b", key):
        return key + equals + re.sub(r"""[\w+]*:\\?//[^\s'"\]]*""", HIDDEN, text)
    name = key.rpartition(".")[2].lstrip("+")
    is_literal = "${oc.env:" not in text and text.lower() not in ("", "true", "false", "null")
    if is_literal and holds_a_secret(key):
        text = f"${{oc.env:{name.upper()}}}"
    return key + equals + redact(text)


def holds_a_secret(key: str) -> bool:
    section, _, name = key.lstrip("+").partition(".")
    if section == "env_vars":
        return is_secret_name(name)
    return is_secret_under((section,), key.lstrip("+"), "text")
