"""Says where a verb looks for a run that is given by its name: where a launch would have put it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.config.site import read_site
from launcher.settings.dotted import Tree
from validations.errors import ConfigError, Fault, UsageError, refuse
from validations.types import absolute_path, spell

if TYPE_CHECKING:
    from launcher.config.compose import Collection

_KEY = "base_results_dir"


def results_folder() -> Path:
    """Returns the site's results folder, else ./results. Only an interpolation makes this import Hydra."""
    site = read_site()
    if site and "${" in str(site.values.get(_KEY)):
        from launcher.config.compose import Collection

        return _of_a_launch(Collection(), ())
    return _folder_in(site.values | site.sections if site else {})


def results_folders(collection: "Collection") -> Iterator[Path]:
    """Yields the results folder of a launch from these configs, and then that of each of their cluster files."""
    yield _of_a_launch(collection, ())
    for name in (name for source in collection.sources[:-1] for name in source.choices("cluster")):
        with suppress(UsageError):  # A file that cannot be launched from has put no run anywhere.
            yield _of_a_launch(collection, [f"cluster={name}"])


def _of_a_launch(collection: "Collection", choices: Sequence[str]) -> Path:
    from launcher.config.overrides import Override
    from launcher.config.validate import Draft

    drafted = Draft(collection.compose(list(map(Override.parse, choices))), ())
    drafted.resolve()
    refuse(fault for fault in drafted.faults if fault.key == _KEY)
    return _folder_in(drafted.tree)


def _folder_in(tree: Tree) -> Path:
    folder = tree.get(_KEY) or "results"
    if isinstance(folder, dict | list):
        raise ConfigError(
            [Fault(_KEY, "must be one folder", "Correct it in the site's defaults or your config")]
        )
    return Path(absolute_path(spell(folder)))
