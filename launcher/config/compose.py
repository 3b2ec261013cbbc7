"""Has Hydra compose the config groups, and returns the result as plain data."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from launcher.bundle import COLLECTION
from launcher.clusters.registry import CLUSTERS
from launcher.config.hydra_internals import Loader
from launcher.config.hyperpod import TYPE_KEYS, back_end, cluster_to_select
from launcher.config.layers import Layer, Layers, Source, paths_to
from launcher.config.overrides import Override, parse_value
from launcher.config.resolvers import register_resolvers
from launcher.config.scalars import EMPTY, from_omegaconf
from launcher.config.site import Site, read_site
from launcher.config.source import CollectionSource, name_for, with_paths
from launcher.runs.run import RECORD_FILE
from launcher.settings.base import INHERITS_KEY, config_key
from launcher.settings.dotted import get, merge
from launcher.stages.base import ByFamily
from launcher.stages.registry import STAGES, entry_for
from validations.errors import ConfigError, Fault, UsageError, suggest

_PRIMARY = "recipe_launcher_primary"
DEFAULT_RECIPE = "tiny/pretrain"
_DEFAULT_CHOICES = {"cluster": "local", "recipes": DEFAULT_RECIPE}
_OF_ONE_LAUNCH = ("after", "base_results_dir", "dry_run")
"""A run that is launched from another's saved config does not take these keys from it."""


@dataclass(frozen=True)
class Composed:
    tree: dict[str, Any]
    """Interpolations in it are not yet resolved."""
    choices: Mapping[str, str | None]
    """Maps each group to the config that was chosen for it."""
    selected: Mapping[str, str] = field(default_factory=dict)
    """Holds only the choices that were typed on the command line."""
    layers: Sequence[Layer] = ()
    """`tree` was merged from these files, in this order."""
    resumes: bool = False
    """This is true when a run is resumed, and false for a new one."""
    with_selections: Callable[[tuple[Override, ...]], "Composed"] | None = None
    """Composes again, with further choices."""
    site: Site | None = None
    """Its choices of configs are made. Its other keys are not yet in `tree`."""


@dataclass(frozen=True)
class Collection:
    """Holds the folders that configs come from: `--config-path`, `--config-dir`, and ours beneath them."""

    config_path: Path | None = None
    config_dirs: tuple[Path, ...] = ()
    config_name: str = "config"

    @cached_property
    def sources(self) -> list[CollectionSource]:
        folders = [*filter(None, [self.config_path]), *self.config_dirs]
        for folder in folders:
            if not folder.is_dir():
                raise UsageError(f"the config folder {folder} does not exist.")
        return [CollectionSource("launcher", f"collection://{f.absolute()}") for f in (*folders, COLLECTION)]

    def flags(self) -> list[str]:
        """Returns the command-line flags that ask for this collection."""
        flags = [f"--config-path={self.config_path}"] if self.config_path else []
        flags += [f"--config-dir={folder}" for folder in self.config_dirs]
        return flags if self.config_name == "config" else [*flags, f"--config-name={self.config_name}"]

    def source_of(self, config_path: str) -> CollectionSource | None:
        return next((source for source in self.sources if source.is_config(config_path)), None)

    def choices(self, group: str) -> list[str]:
        found = {choice for source in self.sources for choice in source.choices(group)}
        return sorted(found.union(CLUSTERS.names()) if group == "cluster" else found)

    def selects_group(self, override: Override) -> bool:
        group = _by_group(override).key.partition("@")[0]
        if group in TYPE_KEYS and not override.deletes and "${" not in override.text:
            return True
        if "." in group or override.text.startswith("{"):
            return False
        # The folders of a run are its stages', and no groups.
        return any(source.is_group(group) and not _is_a_run(source) for source in self.sources)

    def compose(self, selections: Sequence[Override]) -> Composed:
        """Composes the configs that `selections` choose. Values are set afterwards, by `Override.apply`."""
        selections = given = list(map(_by_group, selections))
        selected = {s.key: s.text.strip("'\"") for s in selections if s.text not in ("", "null")}
        selections = [self._by_path(s) for s in selections if s.key not in TYPE_KEYS]
        composed, site = self._compose(selections), read_site()
        if site and (defaults := list(self._chosen_by(site, composed, given))):
            if faults := [fault for selection in defaults for fault in self._check(selection)]:
                raise ConfigError(replace(fault, key=f"{site.file}, key {fault.key}") for fault in faults)
            composed = self._compose(selections := [*defaults, *selections])
        if cluster := cluster_to_select(selected, composed.choices):
            composed = self._compose([*selections, Override("", "cluster", cluster)])
        again = cache(partial(self._compose_with, given))
        return replace(composed, selected=selected, with_selections=again, site=site)

    def _by_path(self, selection: Override) -> Override:
        """Lets `recipes=./my.yaml` choose a file that lies in no config folder."""
        text = selection.text.strip("'\"")
        is_path = text.startswith(("/", "./", "../", "~/"))
        if selection.deletes or not (is_path or text.endswith((".yaml", ".yml"))):
            return selection
        if not is_path and self.source_of(f"{selection.key.partition('@')[0]}/{text}"):
            return selection
        path = os.path.abspath(os.path.expanduser(text))
        if file := next(filter(os.path.isfile, (path, f"{path}.yaml", f"{path}.yml")), None):
            return replace(selection, text=name_for(Path(file)))
        raise ConfigError([Fault(selection.key, f"there is no file {path}", "Check the path", text)])

    def _chosen_by(self, site: Site, composed: Composed, typed: Sequence[Override]) -> Iterator[Override]:
        """Yields the site's choice for each group for which the user has made none, typed or in a file."""
        if self._primary_source is Source.SAVED:
            return
        own = Layers([layer for layer in composed.layers if layer.source is not Source.SHIPPED])
        chosen = {"cluster" if s.key in TYPE_KEYS else s.key for s in typed}
        chosen.update(self._mentioned_groups(self.config_name, by_the_user=True))
        if any(map(own.source, TYPE_KEYS)) or isinstance(composed.tree.get("cluster"), str):
            chosen.add("cluster")
        for group, choice in composed.choices.items():
            wanted = site.cluster if group == "cluster" else site.values.get(group)
            is_described = group != "cluster" and (own.source(group) or composed.choices.get("pipeline"))
            is_open = choice in (None, _DEFAULT_CHOICES.get(group)) and group not in chosen
            if wanted and is_open and not is_described:
                yield self._by_path(
                    Override("", group, back_end(wanted) if group == "cluster" else str(wanted))
                )

    def _compose_with(self, selections: Sequence[Override], more: Sequence[Override]) -> Composed:
        return self.compose([*selections, *more])

    def _compose(self, selections: Sequence[Override]) -> Composed:
        if faults := [fault for selection in selections for fault in self._check(selection)]:
            raise ConfigError(faults)
        # Every stage's group is in the defaults list already, so Hydra would refuse a `+`.
        ours = self._groups(selections)
        named = [s.key for s in selections if "@" in s.key and entry_for(s.key.partition("@")[0])]
        arguments = [
            f"{s.key}={s.text or 'null'}" if s.key in (*ours, *named) and not s.deletes else str(s)
            for s in selections
        ]
        if named:
            # A pipeline's file may have an entry for the stage, and Hydra refuses a second one.
            present = self._compose([s for s in selections if s.key not in named]).choices
            ours[:0] = [group for group in dict.fromkeys(named) if group not in present]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*Defaults list is missing `_self_`")
                return self._load(ours, selections, arguments)
        except (HydraException, ValueError) as error:
            message = str(error).partition("Config search path:")[0].strip()
            if missing := re.search(r"Could not load '([^/']+)/([^']+)'", message):
                message += f" {suggest(missing[2], self.choices(missing[1]))}"
            raise UsageError(with_paths(message).replace(_PRIMARY, self.config_name).rstrip()) from error
        except RecursionError:
            raise UsageError(
                f"{with_paths(' '.join(arguments)) or self.config_name}: its `defaults` lead back to itself. "
                "A file replaces the config of the same name, so give one that extends it another name."
            ) from None

    def _groups(self, selections: Sequence[Override]) -> list[str]:
        """Returns our groups in the order of the defaults list. `pipeline` is last: it chooses for the others."""
        typed = (s.key for s in selections if s.key not in ("cluster", "pipeline", "recipes"))
        stages = (config_key(name) for name in (*STAGES.built_in, *typed) if name in STAGES)
        return list(dict.fromkeys(["cluster", *stages, "pipeline"]))

    def _check(self, selection: Override) -> Iterator[Fault]:
        group, choice = selection.key.partition("@")[0], selection.text
        if choice[:1] in ("'", '"'):
            choice = parse_value(choice) if choice[-1] == choice[0] else choice
        if selection.deletes or choice in ("null", "") or choice[0] == "[":
            return
        if self.source_of(f"{group}/{choice}") or (group == "cluster" and choice in CLUSTERS):
            return
        entry, family = entry_for(group), choice.partition("/")[0]
        if isinstance(entry, ByFamily) and family not in entry.classes:
            yield unknown_family(group, family, entry, choice)
        else:
            known = self.choices(group)
            cure = suggest(choice, known) or suggest(choice, (c for c in known if c.startswith(f"{family}/")))
            yield Fault(group, "there is no such config", cure or "Add its folder with --config-dir", choice)

    def _load(self, groups: Sequence[str], selections: Sequence[Override], arguments: list[str]) -> Composed:
        _set_up_hydra()
        store = ConfigStore.instance()
        store.store(name=_PRIMARY, node=self._primary(groups, selections))
        for selection in selections:
            if selection.key == "cluster" and not self.source_of(f"cluster/{selection.text}"):
                # A back end from another package needs no file.
                store.store(group="cluster", name=selection.text, node={"cluster_type": selection.text})
        layers: list[Layer] = []

        def add_layer(loaded: ConfigResult, name: str, is_primary: bool) -> None:
            is_ours = loaded.path == self.sources[-1].full_path() and with_paths(name) == name
            source = Source.SHIPPED if is_ours else Source.FILE
            tree = _inherit_empty_sections(loaded.config, layers)
            layers.append(Layer(self._primary_source if is_primary else source, from_omegaconf(tree)))

        config, choices = Loader(self.sources, add_layer).compose(_PRIMARY, arguments)
        tree = from_omegaconf(OmegaConf.to_container(config))
        tree.pop("hydra", None)
        choices = {group: with_paths(c) if isinstance(c, str) else c for group, c in choices.items()}
        return Composed(tree, choices, layers=tuple(layers))

    @property
    def _primary_source(self) -> Source:
        source = self.source_of(self.config_name)
        if source is None or source is self.sources[-1]:
            return Source.SHIPPED
        return Source.SAVED if _is_a_run(source) else Source.FILE

    def _is_replaced(self, key: str, section: object, selections: Sequence[Override]) -> bool:
        """Returns whether a section of the primary config is dropped, as one that would undo a typed choice is."""
        chosen = {s.key: s.text.strip("'\"") for s in selections if not s.deletes}
        if key == "cluster" and back_end(chosen.get(key)) in CLUSTERS:
            own = get(section, "cluster_type")
            differs = own not in (None, EMPTY) and back_end(own) != back_end(chosen[key])
            return differs and isinstance(section, dict) and "cluster_config" not in section
        is_chosen = any(key == group.rpartition("@")[2] for group in chosen) or (
            "pipeline" in chosen and (get(section, INHERITS_KEY) is not None or entry_for(key) is not None)
        )
        return (is_chosen or key in _OF_ONE_LAUNCH) and self._primary_source is Source.SAVED

    def _primary(self, groups: Sequence[str], selections: Sequence[Override]) -> Any:
        """Returns the primary config, with each of our groups that it does not mention put beneath it."""
        source = self.source_of(self.config_name)
        if source is None or (self.config_path and source is self.sources[-1]):
            problem = f"{self.config_path or 'the config folders'} has no {self.config_name}.yaml"
            raise UsageError(f"{problem}. Name the primary config with --config-name.")
        config = source.load_config(self.config_name).config
        whole: Any = OmegaConf.to_container(config)
        tree = {key: value for key, value in whole.items() if not self._is_replaced(key, value, selections)}
        mentioned = set(self._mentioned_groups(self.config_name))
        added = [
            {group: None if group in tree else _DEFAULT_CHOICES.get(group)}
            for group in groups
            if group not in mentioned
        ]
        own = tree.get("defaults") or []
        # Hydra wants `override` entries last.
        overriding = [entry for entry in own if isinstance(entry, dict) and "override " in "".join(entry)]
        own = [entry for entry in own if entry not in overriding and "hydra/" not in "".join(entry)]
        pipeline = [entry for entry in added if "pipeline" in entry]
        defaults = [entry for entry in added if entry not in pipeline] + own
        if "_self_" not in defaults:
            defaults.append("_self_")
        defaults += pipeline + [entry for entry in overriding if "hydra/" not in "".join(entry)]
        return {key: value for key, value in tree.items() if key != "hydra"} | {"defaults": defaults}

    def _mentioned_groups(
        self, config_name: str, depth: int = 0, *, by_the_user: bool = False
    ) -> Iterator[str]:
        source = self.source_of(config_name)
        if by_the_user and source is self.sources[-1]:
            return
        for entry in (source and depth < 10 and source.read(config_name)[0].get("defaults")) or ():
            if isinstance(entry, dict):
                yield from (
                    key.split()[-1].lstrip("/") for key in entry if by_the_user or "override " not in key
                )
            elif entry != "_self_":
                name = str(entry).partition("@")[0].lstrip("/")
                yield from self._mentioned_groups(name, depth + 1, by_the_user=by_the_user)


def _is_a_run(source: CollectionSource) -> bool:
    return Path(source.path, RECORD_FILE).is_file()


def _by_group(selection: Override) -> Override:
    """Reads `training@x=...`, as `stages` spells it, as a choice from that stage's group."""
    kind, at, name = selection.key.partition("@")
    return replace(selection, key=f"{config_key(kind)}@{name}") if at else selection


def _inherit_empty_sections(config: Any, earlier: Sequence[Layer]) -> Any:
    """Lets a key with nothing after it keep the section that it inherits. Changes `config`, and returns its data."""
    tree: Any = OmegaConf.to_container(config)
    if empty := list(paths_to(EMPTY, tree)):
        inherited: Any = reduce(merge, (layer.tree for layer in earlier), {})
        for *parents, name in empty:
            for section in (reduce(getitem, parents, root) for root in (config, tree)):
                section[name] = None
                if isinstance(get(inherited, ".".join([*parents, name])), dict):
                    del section[name]
    return tree


def unknown_family(key: str, family: str, entry: ByFamily, value: str) -> Fault:
    return Fault(key, f"no class serves the family {family}", suggest(family, entry.classes, most=100), value)


@cache
def _set_up_hydra() -> None:
    version.setbase("1.3")
    setup_globals()
    register_resolvers()
