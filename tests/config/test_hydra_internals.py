"""Hydra's private parts are used in one module only."""

import ast
import re

from hydra.plugins.config_source import ConfigSource

from tests.support.driver import ROOT

PUBLIC_MODULES = {
    *("hydra", "hydra.errors", "hydra.plugins.config_source", "hydra.core.config_store"),
    *("hydra.core.object_type", "hydra.core.override_parser.types", "hydra.core.utils"),
}
PRIVATE_METHODS = {name for name in vars(ConfigSource) if re.match(r"_[a-z]", name)}


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and node.attr in {"_internal", *PRIVATE_METHODS}:
            yield node.attr
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            module = getattr(node, "module", None) or alias.name
            if module.split(".")[0] == "hydra" and (module not in PUBLIC_MODULES or alias.name[0] == "_"):
                yield module


def test_only_one_module_uses_hydras_private_parts():
    sources = {file: file.read_text() for file in (ROOT / "launcher").rglob("*.py")}
    users = [file for file, source in sources.items() if "hydra" in source and any(private_uses(source))]

    assert users == [ROOT / "launcher/config/hydra_internals.py"]
