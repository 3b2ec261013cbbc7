"""Turns composed data and the user's overrides into the typed Config. OmegaConf and plain dicts end here."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from launcher.clusters.registry import CLUSTERS, cluster_with
from launcher.config.compose import DEFAULT_RECIPE, Composed, unknown_family
from launcher.config.conditions import Scope, ignored_keys
from launcher.config.hyperpod import RECIPE_OVERRIDES, Rewriter, our_path
from launcher.config.keys import (
    all_keys,
    defaults_of,
    fields_of,
    is_list,
    is_mapping,
    parts_in_last_name,
    types_at,
    value_kind,
)
from launcher.config.layers import Layer, Layers, Source, paths_to
from launcher.config.named_stages import NamedStages
from launcher.config.overrides import Override
from launcher.config.precedence import Section, saved_limits
from launcher.config.resolvers import interpolations, resolve
from launcher.config.sections import validate_section
from launcher.config.site_layer import with_site
from launcher.config.stage_names import Listed, read_stages
from launcher.hardware.instance import CPU
from launcher.planning.schema import Config, GitSettings, LaunchSettings, StageConfig
from launcher.settings.base import INHERITS_KEY, SCRIPT_KEY, config_key
from launcher.settings.dotted import Tree, copy_tree, get, is_under, merge, put
from launcher.stages.base import ByDevice, ByFamily, Context, Stage, StageClass, any_class
from launcher.stages.data_flow import data_maker, reads_builtin
from launcher.stages.registry import STAGES, StageEntry, entry_for, external_stage, feedback_stage
from validations.errors import ConfigError, Fault, suggest
from validations.types import Settings, absolute_path

_LAUNCH_KEYS = set(fields_of(LaunchSettings))
_MODEL = "model.hf_model_name_or_path"
_USUAL_PLACE = {"download": -3, "quality_filtering": -2, "data_preparation": -1, "evaluation": 1, "export": 2}


@dataclass(frozen=True)
class Checked:
    """With faults, `config` holds the sections that were valid, so that their checks can add to the list."""

    config: Config
    faults: tuple[Fault, ...]
    complete: bool


class Draft:
    """Holds the config as plain data while overrides are applied to it."""

    def __init__(self, composed: Composed, overrides: Sequence[Override]) -> None:
        self._named = named = NamedStages(with_site(composed, overrides), overrides)
        composed, overrides = named.composed, named.overrides
        self.choices = named.choices
        self.tree: dict[str, Any] = copy_tree(composed.tree)
        self._selected = composed.selected
        self._typed_tree: Tree = {}
        typed = [our_path(override.path) for override in overrides]
        typed += [(name, *path[1:]) for name, key in named.heirs.items() for path in typed if path[0] == key]
        self._typed = frozenset(map(".".join, typed))
        self.cluster_was_chosen = "cluster" in composed.selected
        self.faults: list[Fault] = []
        self.stages_before: Callable[[LaunchSettings], Sequence[Stage[Any]]] = lambda launch: ()
        """Returns the stages of `from_run`, which decide whose data a stage gets."""
        self._resolved = False
        if isinstance(self.tree.get("cluster"), str):
            self.tree["cluster"] = {"cluster_type": self.tree["cluster"]}
        self._rewriter = Rewriter(self.tree, self.choices, composed.selected, overrides, composed.resumes)
        # Read before the overrides, so that a stray `recipes.dpo.beta` cannot change the method.
        self._feedback = {"recipes": feedback_stage(self._section("recipes"))}
        for name in (name for name, stage in named.by_name.items() if stage.kind == "training"):
            self._feedback[name] = feedback_stage(recipe := named.composed_section(name))
            self._rewriter.recognise(name, recipe, inherits=name in named.heirs)
        self._layers = self._apply_all(composed, overrides)
        self._notes: dict[str, list[str]] = {}
        for key in self.tree:
            self.faults += self._precedence(key).apply_precedence()
            self.faults += () if composed.resumes else saved_limits(key, self.tree, self._layers)
        for key in self.tree:
            nodes = get(named.composed_section(key), "trainer.num_nodes")
            if type(nodes) is int and get(self.tree, f"{key}.trainer.num_nodes") == "auto":
                self.tree[key]["trainer"].setdefault("nominal_nodes", nodes)

    def _apply_all(self, composed: Composed, overrides: Sequence[Override]) -> Layers:
        """Applies the overrides. Those of named stages come last, since they go over what the stages inherit."""
        named = self._named
        self._clear_mappings(composed.layers, self.tree.keys() - named.by_name)
        self._apply_each([override for override in overrides if override.path[0] not in named.by_name])
        self._rewriter.gather(self.tree)
        layers = list(composed.layers)
        if moved := get(composed.tree, RECIPE_OVERRIDES):
            layers.append(Layer(Source.FILE, {"recipes": moved}))
        inherited = named.inherit(self.tree, [*layers, Layer(Source.TYPED, self._typed_tree)])
        self._clear_mappings(composed.layers, named.by_name)
        self._apply_each([override for override in overrides if override.path[0] in named.by_name])
        named.finish(self.tree, self._typed_tree)
        self.faults += named.faults
        return Layers([*inherited, *layers, Layer(Source.TYPED, self._typed_tree)])

    def _apply_each(self, overrides: Sequence[Override]) -> None:
        for override in overrides:
            try:
                if not self._rewriter.applies_empty(self.tree, override):
                    self._apply(override)
            except ValueError as error:
                self.faults.append(Fault(override.key, str(error)))

    def _apply(self, override: Override) -> None:
        override = override.with_last_parts_joined(parts_in_last_name(*self._in_schema(override.path)))
        kind = value_kind(*self._in_schema(override.path))
        override.apply(self.tree, kind, lambda path: is_list(*self._in_schema(path)))
        if not override.deletes:
            typed = override.value(kind)
            for name in reversed(our_path(override.path)):
                typed = {name: typed}
            self._typed_tree = merge(self._typed_tree, typed)

    def _clear_mappings(self, layers: Sequence[Layer], sections: Container[str]) -> None:
        """Makes `columns: {}` in a file drop the names that it inherits, which merging would keep."""
        for rank, layer in enumerate(layers):
            for path in paths_to({}, layer.tree) if layer.source is Source.FILE else ():
                key = ".".join(path)
                if path[0] in sections and get(self.tree, key) and is_mapping(*self._in_schema(path)):
                    later = (found for above in layers[rank:] if (found := get(above.tree, key)))
                    put(self.tree, key, copy_tree(reduce(merge, later, {})))

    def _precedence(self, key: str) -> Section:
        find_model = (lambda: GitSettings) if key == "git" else partial(self._model, key)
        return Section(self.tree, self._layers, key, find_model, self._notes.setdefault(key, []))

    def _in_schema(self, typed: tuple[str, ...]) -> tuple[type[Settings], tuple[str, ...]]:
        """Returns the model that owns a key, and the key's path within it."""
        path = our_path(typed)
        model = self._model(path[0])
        return (model, path[1:]) if model else (LaunchSettings, path)

    def _section(self, key: str) -> dict[str, Any]:
        section = self.tree.get(key)
        return section if isinstance(section, dict) else {}

    def _cluster_name(self) -> str:
        return str(self._section("cluster").get("cluster_type") or self.choices.get("cluster") or "local")

    def _family(self, key: str, entry: ByFamily) -> str:
        family, slash, _ = (self.choices.get(key) or "").partition("/")
        return str(self._section(key).get("family") or (slash and family) or entry.default)

    def _entry(self, key: str) -> StageEntry | None:
        if key in self._named.by_name:
            return STAGES[self._named.by_name[key].kind]
        return None if key in _LAUNCH_KEYS or key == "cluster" else entry_for(key)

    def _serves(self, key: str) -> StageClass | ByDevice | None:
        if key in self._rewriter.trainers:
            return external_stage()
        entry = self._feedback.get(key) or self._entry(key)
        return entry.classes.get(self._family(key, entry)) if isinstance(entry, ByFamily) else entry

    def _model(self, key: str) -> type[Settings] | None:
        if key == "cluster":
            return CLUSTERS[self._cluster_name()].settings_model if self._cluster_name() in CLUSTERS else None
        serves = self._serves(key)
        return any_class(serves).settings_model if serves else None

    def resolve(self) -> None:
        """Resolves interpolations, only once, since what an escape leaves behind would be taken for another."""
        if not self._resolved and any(interpolations(self.tree)):
            self._resolved = True
            defaults = {key: defaults_of(model) for key in self.tree if (model := self._model(key))}
            scope = merge(self._rewriter.aliases, merge(defaults_of(LaunchSettings) | defaults, self.tree))
            for key in defaults:
                # A reference to a stage's model means the recipe's own, if no other is named.
                if (own := get(scope, f"{key}.model.fallback")) and not get(scope, f"{key}.{_MODEL}"):
                    scope = merge(scope, {key: {"model": {"hf_model_name_or_path": own}}})
            self.tree, faults = resolve(self.tree, scope, self.choices)
            self.faults += faults

    def _validate(self, model: type[Any], data: object, key: str, siblings: Sequence[str] = ()) -> Any:
        settings, faults = validate_section(model, data, key, siblings)
        unresolved = {key for fault in self.faults for key in (fault.key, re.sub(r"\.\d+$", "", fault.key))}
        self.faults += [fault for fault in faults if fault.key not in unresolved]
        return settings

    def _validate_own(self, key: str, selector: str | None) -> Any:
        """Validates the section of a cluster or a stage, without the key that chose its class."""
        data, model = self.tree.get(key), self._model(key)
        if isinstance(data, dict):
            ours = (selector, INHERITS_KEY if key in self._named.by_name else None)
            data = {name: value for name, value in data.items() if name not in ours}
            if model and isinstance(data.get(key), dict) and key not in model.model_fields:
                cure = "If it comes from a `defaults` list, end that entry with @_here_"
                self.faults.append(Fault(f"{key}.{key}", "lies one level too deep", cure))
                return None
        return model and self._validate(model, data, key)

    def validate(self) -> Checked:
        self.resolve()
        self._resolved = True
        self._rewriter.finish(self.tree)
        self._feedback |= {key: feedback_stage([name]) for key, name in self._rewriter.translated.items()}
        stage_keys = [key for key in self.tree if self._entry(key)]
        top = {key: value for key, value in self.tree.items() if key not in (*stage_keys, "cluster")}
        groups = ["cluster", "pipeline", SCRIPT_KEY, *map(config_key, STAGES.built_in), *self._named.by_name]
        launch: LaunchSettings | None = self._validate(LaunchSettings, top, "", groups)
        self.faults = [self._with_section(fault, top, stage_keys) for fault in self.faults]
        at_fault = self._faulty_sections()
        if launch is None and not at_fault & {"instance", "instance_type", "git", "container"}:
            valid = {key: value for key, value in top.items() if key not in at_fault}
            launch, _ = validate_section(LaunchSettings, valid, "")

        cluster_name = self._cluster_name()
        if cluster_name not in CLUSTERS:
            cure = suggest(cluster_name, CLUSTERS.names())
            self.faults.append(Fault("cluster.cluster_type", "there is no such back end", cure, cluster_name))
        cluster_settings = self._validate_own("cluster", "cluster_type")

        wanted = dict(self._stage_keys(launch.stages if launch else None))
        stages = [self._stage(name, key) for name, key in wanted.items()]
        if launch and all(stages):
            before = self.stages_before(launch)
            stages = [*self._without_demo_limits(list(filter(None, stages)), before)]
            self._refuse_ignored_keys(
                launch, cluster_settings, _without_hardware(filter(None, stages), before)
            )
        warnings = [*self._rewriter.warnings, *self._named.passed_over(self._typed_tree)]
        used = {*wanted.values(), *self._named.heirs.values()}
        if "stages" not in self._faulty_sections():
            for key in dict.fromkeys([*stage_keys, *filter(entry_for, [*self._selected, *self._typed_tree])]):
                warnings += () if key in used else self._check_unused(key, wanted)
        for key in wanted.values():
            if self._named.heirs.get(key, key) == "recipes":
                self._refuse_model_without_recipe(key)
        faults = self._rewriter.as_typed([*self._rewriter.faults, *map(self._at_its_origin, self.faults)])
        if launch is None or cluster_name not in CLUSTERS:
            raise ConfigError(faults)
        cluster_class = CLUSTERS[cluster_name]
        config = Config(
            launch=launch,
            cluster_name=cluster_class.name,
            cluster=cluster_with(
                cluster_class, cluster_settings or cluster_class.settings_model.model_construct()
            ),
            stages=tuple(filter(None, stages)),
            choices=self.choices,
            warnings=tuple(warnings),
            typed=self._typed,
        )
        complete = all(stages) and cluster_settings is not None and "stages" not in self._faulty_sections()
        return Checked(config, tuple(faults), complete)

    def _at_its_origin(self, fault: Fault) -> Fault:
        """Names the key as the user wrote it, and the site's file, which no command line shows."""
        site, key = self._named.composed.site, self._named.origin(fault.key, self._layers)
        if site and self._layers.source(fault.key) is Source.SITE:
            fault = replace(fault, problem=f"{fault.problem.rstrip('.')} (set in {site.file})")
        return replace(fault, key=key)

    def _is_the_sites(self, key: str) -> bool:
        """Returns whether a section is there only as a site's default, for the runs that have that stage."""
        site = self._named.composed.site
        sources = {layer.source for layer in self._layers.layers if key in layer.tree}
        is_chosen = site and key in site.values
        return bool(is_chosen) or (Source.SITE in sources and sources <= {Source.SITE, Source.SHIPPED})

    def _with_section(self, fault: Fault, top: Tree, stage_keys: Sequence[str]) -> Fault:
        """Suggests the full key where the user typed one without its stage, as messages and docs name it."""
        typed = next((key for key in sorted(self._typed) if is_under(key, [fault.key])), None)
        if fault.problem != "unknown key" or fault.key not in top or not typed:
            return fault
        models = ((key, self._model(key)) for key in stage_keys if self.tree[key])
        full = []
        for key, model in ((key, model) for key, model in models if model):
            deeper = (one for one in all_keys(model, f"{key}.") if one.endswith(f".{typed}"))
            full += [f"{key}.{typed}"] if types_at(model, typed.split(".")) else sorted(deeper, key=len)[:1]
        return replace(fault, cure=f"Did you mean {' or '.join(full)}?") if full else fault

    def _faulty_sections(self) -> set[str]:
        return {fault.key.partition(".")[0] for fault in self.faults}

    def _without_demo_limits(
        self, stages: Sequence[StageConfig], before: Sequence[Stage[Any]]
    ) -> Iterator[StageConfig | None]:
        """Drops the demo limits of the stages that get the user's data by way of an earlier stage."""
        for config, stage in zip(stages, _without_hardware(stages, before), strict=True):
            has_other_data = data_maker(stage) and not reads_builtin(stage)
            is_changed = has_other_data and self._precedence(config.key).drop_demo_limits()
            yield self._stage(config.name, config.key) if is_changed else config

    def _refuse_ignored_keys(
        self, launch: LaunchSettings, cluster: Settings | None, stages: Sequence[Stage[Any]]
    ) -> None:
        scopes = [Scope(stage.context.key, stage.settings, launch, stage) for stage in stages]
        scopes += [Scope("cluster", cluster, launch)] if cluster else []
        found = [fault for scope in scopes for fault in ignored_keys(scope, self.tree, self._layers)]
        ignored = {fault.key for fault in found}
        for fault in found:
            # A class's key has an effect if any of the stages that get it reads it.
            origin = self._named.origin(fault.key, self._layers)
            keys = (f"{scope.key}.{origin.partition('.')[2]}" for scope in scopes)
            sharing = [key for key in keys if self._named.origin(key, self._layers) == origin]
            if ignored.issuperset(sharing) and fault.key == sharing[0]:
                self.faults.append(fault)

    @property
    def _has_default_recipe(self) -> bool:
        return self.choices.get("recipes") == DEFAULT_RECIPE and "recipes" not in self._selected

    def _refuse_model_without_recipe(self, section: str) -> None:
        for key in (f"{section}.{_MODEL}", f"{section}.model.fallback"):
            is_typed = self._layers.source(key) is Source.TYPED
            if self._has_default_recipe and is_typed and (name := get(self.tree, key)):
                problem = (
                    f"would be tuned at the rate and width of {DEFAULT_RECIPE}, which is for a toy model"
                )
                group = self._named.origin(key, self._layers).partition(".")[0]
                cure = f"Add {group}=generic/finetune or {group}=generic/lora; {group}={DEFAULT_RECIPE} accepts it"
                self.faults.append(Fault(key, problem, cure, name))

    def _check_unused(self, key: str, wanted: Mapping[str, str]) -> list[str]:
        """Refuses a section that the user asks for and no stage reads. Returns warnings of one that only a file has."""
        stage = "training" if key == "recipes" else key
        if SCRIPT_KEY in wanted.values():
            cure = (
                f"Remove it, or {SCRIPT_KEY}, which runs alone. In a pipeline, a script is the stage `custom`"
            )
        elif apart := [name for name, one in self._named.by_name.items() if one.kind == stage]:
            cure = f"{apart[0]} has a whole section of its own. Set its keys there: {apart[0]}.KEY=VALUE"
        else:
            entries = [str(self._named.by_name.get(name, name)) for name in wanted]
            listed = sorted([*entries, stage], key=lambda name: _USUAL_PLACE.get(name, 0))
            cure = f"Remove it, or list the stage: stages=[{stage}] or stages=[{','.join(listed)}]"
        fault = Fault(key, "is configured, but no stage of this run uses it", cure)
        is_preset = self.choices.get("pipeline") or (key == "recipes" and self._has_default_recipe)
        if key in self._selected or self._typed_tree.get(key):
            self.faults.append(fault)
        elif is_preset or self._is_the_sites(key) or "stages" in self._typed_tree or not self.tree.get(key):
            return []
        elif self._has_default_recipe and not self.tree.get("stages") and "recipes" in wanted.values():
            # The run would pre-train the toy model in place of what the file describes.
            self.faults.append(fault)
        if self.tree.get(key):
            self._stage(key, key)
        return [f"{key} is configured, but no stage of this run uses it; see `stages`."]

    def _stage_keys(self, names: Sequence[str] | None) -> Iterator[tuple[str, str]]:
        if self.tree.get(SCRIPT_KEY):
            if names is not None:
                cure = "Drop one. To put a script into a pipeline, list the stage `custom`, which has the same keys"
                problem = f"conflicts with {SCRIPT_KEY}, which runs alone"
                self.faults.append(Fault("stages", problem, cure, list(names)))
            yield "training", SCRIPT_KEY
            return
        if names == ():
            self.faults.append(Fault("stages", "is empty", "List at least one stage"))
        listed, faults = read_stages(("training",) if names is None else names, self._named.composed.choices)
        self.faults += faults
        for stage in listed:
            if stage.is_named and stage != self._named.by_name.get(stage.name):
                problem = "a stage's name cannot come from an interpolation"
                self.faults.append(Fault("stages", problem, "Write it out", str(stage)))
            else:
                yield stage.name, stage.key

    def _stage(self, name: str, key: str) -> StageConfig | None:
        entry, serves = self._entry(key), self._serves(key)
        family = self._family(key, entry) if isinstance(entry, ByFamily) else None
        if isinstance(entry, ByFamily) and family and serves is None:
            self.faults.append(unknown_family(key, family, entry, self.choices.get(key) or family))
        settings = self._validate_own(key, "family" if family else None)
        kind = "custom" if key == SCRIPT_KEY else self._named.by_name.get(name, Listed(name, name)).kind
        relative = frozenset(_relative_paths(self.tree.get(key)))
        if not (serves and settings):
            return None
        notes = (*self._rewriter.notes.get(key, ()), *self._notes.get(key, ()))
        return StageConfig(name, key, serves, settings, family, kind, relative, notes)


def _relative_paths(value: object) -> Iterator[str]:
    """Yields each text that could be a relative path, made absolute. Validation forgets how a path was typed."""
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _relative_paths(child)
    elif isinstance(value, str) and value and (value.startswith("~/") or value[0] not in "/~"):
        yield absolute_path(value)


def _without_hardware(configs: Iterable[StageConfig], before: Sequence[Stage[Any]] = ()) -> list[Stage[Any]]:
    """Returns the stages before they have hardware, which is enough to ask what they take and make."""
    stages: list[Stage[Any]] = []
    for config in configs:
        context = Context(config.name, config.key, CPU, earlier=(*before, *stages))
        stages.append(any_class(config.serves)(config.settings, context))
    return stages
