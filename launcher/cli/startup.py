"""Spares a launch pydantic's search for plugins, which reads the metadata of every installed package."""

import os

_VARIABLE = "PYDANTIC_DISABLE_PLUGINS"
_WAS_SET = _VARIABLE in os.environ


def skip_plugins() -> None:
    os.environ.setdefault(_VARIABLE, "__all__")


def restore_environment() -> None:
    """Undoes `skip_plugins`. Call it before submitting, since jobs inherit the environment."""
    if not _WAS_SET:
        os.environ.pop(_VARIABLE, None)
