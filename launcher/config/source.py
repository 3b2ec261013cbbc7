"""Gives Hydra its configs: from folders of YAML through our own reader, or from the catalogue if there is no file."""

import os
import re
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.bundle import COLLECTION
from launcher.config import catalogue
from launcher.config.hydra_internals import read_header
from launcher.config.resolvers import INTERPOLATION_HELP
from launcher.config.scalars import EMPTY, from_omegaconf, to_omegaconf
from launcher.config.yaml_files import parse_yaml, read_text, with_own_folder
from validations.errors import ConfigError, Fault

_BY_PATH = re.compile(r"_file_((?:[0-9a-f]{2})+)_")


def name_for(file: Path) -> str:
    """Returns a config name that stands for this file. Hydra's grammar and look-up cannot take a path as it is."""
    return f"_file_{os.fsencode(file).hex()}_"


def with_paths(text: str) -> str:
    """Puts the path of its file in place of each name that `name_for` made."""
    return _BY_PATH.sub(lambda found: os.fsdecode(bytes.fromhex(found[1])), text)


class CollectionSource(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "collection"

    def _file(self, config_path: str) -> Path | None:
        stem = config_path.removesuffix(".yaml").removesuffix(".yml")
        if by_path := _BY_PATH.fullmatch(stem.rpartition("/")[2]):
            return Path(with_paths(by_path[0]))
        candidates = (Path(self.path, stem + suffix) for suffix in (".yaml", ".yml"))
        return next((path for path in candidates if path.is_file()), None)

    def _has_catalogue(self, group: str) -> bool:
        return group == "recipes" and Path(self.path) == COLLECTION.absolute()

    def catalogued(self, config_path: str) -> tuple[str, dict[str, Any]] | None:
        """Returns the description and data of a recipe that has no file."""
        group, _, name = config_path.removesuffix(".yaml").partition("/")
        is_served = self._has_catalogue(group) and not self._file(config_path)
        return catalogue.recipe(name) if is_served else None

    def read(self, config_path: str, empty: object = None) -> tuple[dict[str, Any], dict[str, str | None]]:
        """Returns a config's data and its header, such as `# @package`."""
        if served := self.catalogued(config_path):
            return served[1], read_header("")
        text = self.text(config_path)
        file = self._file(config_path) or Path(config_path)
        tree = parse_yaml(text, file, empty)
        if "${here:" in text:
            tree = with_own_folder(tree, file)
        if "defaults" in tree:
            tree["defaults"] = from_omegaconf(tree["defaults"])
        if _BY_PATH.search(config_path) and isinstance(tree.get("defaults"), list):
            tree["defaults"] = [_beside(file, entry) for entry in tree["defaults"]]
        return tree, read_header(text[:512])

    def text(self, config_path: str) -> str:
        return read_text(self._file(config_path) or Path(self.path, config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        tree, header = self.read(config_path, EMPTY)
        try:
            config = OmegaConf.create(to_omegaconf(tree))
        except OmegaConfBaseException as error:
            where = f"{self._file(config_path) or config_path}, key {error.full_key}"
            raise ConfigError([Fault(where, "is not a valid interpolation", INTERPOLATION_HELP)]) from error
        return ConfigResult(provider=self.provider, path=self.full_path(), config=config, header=header)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        group, _, family = config_path.partition("/")
        is_family = self._has_catalogue(group) and family in (*catalogue.families(), catalogue.GENERIC)
        return is_family or Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return bool(self._file(config_path) or self.catalogued(config_path))

    def choices(self, group: str) -> list[str]:
        """Lists the configs of a group, such as `llama/7b_finetune`. Names with a leading `_` are parts of others."""
        folder = Path(self.path, group)
        names = (str(file.relative_to(folder).with_suffix("")) for file in folder.rglob("*.y*ml"))
        served = catalogue.names() if self._has_catalogue(group) else ()
        return sorted({*served, *(name for name in names if "/_" not in f"/{name}")})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        if results_filter is not ObjectType.GROUP:
            names.update(self.choices(config_path))
        if results_filter is not ObjectType.CONFIG:
            names.update(path.name for path in Path(self.path, config_path).glob("*/"))
        return sorted(names)


def _beside(file: Path, entry: object) -> object:
    """Lets a file that was chosen by its path extend one that lies beside it."""
    if not isinstance(entry, str) or entry.startswith("/"):
        return entry
    name, _, package = entry.partition("@")
    others = (file.parent / f"{name}{suffix}" for suffix in ("", ".yaml", ".yml"))
    other = next((other for other in others if os.path.isfile(other) and other != file), None)
    return f"{name_for(other)}@{package or '_here_'}" if other else entry
