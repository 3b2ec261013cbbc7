"""Finds and reads the site's defaults: one YAML file of a launch's keys. Every verb imports this, so it is light."""

import os
from dataclasses import dataclass
from pathlib import Path

from launcher.settings.dotted import Tree, get, merge
from validations.errors import UsageError

VARIABLE = "RECIPE_LAUNCHER_SITE"


@dataclass(frozen=True)
class Site:
    file: Path
    sections: Tree
    """Holds the keys that are given a mapping."""
    values: Tree
    """Holds the other top-level keys. Text under the name of a group, as in `cluster: slurm`, chooses a config."""

    @property
    def cluster(self) -> str | None:
        """Returns the back end, or the cluster file, that the site launches on."""
        named = self.values.get("cluster") or self.values.get("cluster_type")
        named = named or get(self.sections, "cluster.cluster_type")
        return str(named) if named else None


def site_file() -> Path | None:
    """Returns the file of site defaults, if there is one."""
    if named := os.environ.get(VARIABLE):
        file = Path(os.path.expanduser(named)).absolute()
        if not os.path.exists(file) or os.path.isdir(file):
            raise UsageError(f"{VARIABLE} names {file}, which is no file. Correct the variable, or unset it.")
        return file
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    file = Path(home, "recipe-launcher", "site.yaml").absolute()
    return file if os.path.lexists(file) else None


def read_site() -> Site | None:
    if (file := site_file()) is None:
        return None
    from launcher.config.yaml_files import parse_yaml, read_text, with_own_folder

    sections: Tree = {}
    values: Tree = {}
    for key, value in with_own_folder(parse_yaml(read_text(file), file), file).items():
        # A key may have dots, as on the command line. So `cluster.partition` can stand beside `cluster: slurm`.
        top, *below = key.split(".")
        for name in reversed(below):
            value = {name: value}
        if isinstance(value, dict):
            sections[top] = merge(sections.get(top), value)
        elif value is not None:
            values[top] = value
    if "defaults" in values:
        raise UsageError(
            f"{file} has a `defaults` list. Choose a config by its group, as in `cluster: slurm`."
        )
    return Site(file, sections, values)
