"""From composed data and the user's overrides to the typed Config. OmegaConf and plain dicts end here."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.clusters.registry import CLUSTERS
from launcher.config.compose import Composed, unknown_family
from launcher.config.dotted import get
from launcher.config.hyperpod import Rewriter, our_path
from launcher.config.keys import defaults_of, is_list, parts_in_last_name, value_kind
from launcher.config.overrides import Override, merge
from launcher.config.resolvers import interpolations, resolve
from launcher.config.scalars import map_leaves
from launcher.config.schema import Config, LaunchSettings, StageConfig
from launcher.config.sections import validate_section
from launcher.stages.base import ByDevice, ByFamily, StageClass
from launcher.stages.registry import SCRIPT_KEY, STAGES, config_key, entry_for, external_stage, feedback_stage
from validations.errors import ConfigError, Fault, suggest
from validations.types import Settings

_LAUNCH_KEYS = {field.alias or name for name, field in LaunchSettings.model_fields.items()}


@dataclass(frozen=True)
class Checked:
    """With faults, `config` holds the sections that were valid, so that their checks can add to the list."""

    config: Config
    faults: tuple[Fault, ...]
    complete: bool


class Draft:
    """The config as plain data, while overrides are applied to it."""

    def __init__(self, composed: Composed, overrides: Sequence[Override]) -> None:
        self.choices = composed.choices
        self.tree: dict[str, Any] = map_leaves(composed.tree, lambda leaf: leaf)
        self.typed_keys = {override.path[0] for override in overrides}
        self._typed = frozenset(".".join(our_path(override.path)) for override in overrides)
        self.cluster_was_chosen = "cluster" in composed.selected
        self.faults: list[Fault] = []
        self._resolved = False
        if isinstance(self.tree.get("cluster"), str):
            self.tree["cluster"] = {"cluster_type": self.tree["cluster"]}
        self._rewriter = Rewriter(self.tree, self.choices, composed.selected, overrides)
        # Read before the overrides, so that a stray `recipes.dpo.beta` cannot change the method.
        self._feedback = feedback_stage(self._section("recipes"))
        for override in overrides:
            try:
                if not self._rewriter.applies_empty(self.tree, override):
                    self._apply(override)
            except ValueError as error:
                self.faults.append(Fault(override.key, str(error)))
        self._rewriter.gather(self.tree)
        for key in self.tree:
            nodes = get(composed.tree, f"{key}.trainer.num_nodes")
            if type(nodes) is int and get(self.tree, f"{key}.trainer.num_nodes") == "auto":
                self.tree[key]["trainer"].setdefault("nominal_nodes", nodes)

    def _apply(self, override: Override) -> None:
        override = override.with_last_parts_joined(parts_in_last_name(*self._in_schema(override.path)))
        kind = value_kind(*self._in_schema(override.path))
        override.apply(self.tree, kind, lambda path: is_list(*self._in_schema(path)))

    def _in_schema(self, typed: tuple[str, ...]) -> tuple[type[Settings], tuple[str, ...]]:
        """The model that owns a key, and the way to the key within it."""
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
        return str(self._section(key).get("family") or (family if slash else entry.default))

    def _serves(self, key: str) -> StageClass | ByDevice | None:
        if key == "recipes" and self._rewriter.trainer:
            return external_stage()
        if key == "recipes" and self._feedback:
            return self._feedback
        entry = None if key in _LAUNCH_KEYS or key == "cluster" else entry_for(key)
        return entry.classes.get(self._family(key, entry)) if isinstance(entry, ByFamily) else entry

    def _model(self, key: str) -> type[Settings] | None:
        if key == "cluster":
            return CLUSTERS[self._cluster_name()].settings_model if self._cluster_name() in CLUSTERS else None
        serves = self._serves(key)
        stage = next(iter(serves.classes.values())) if isinstance(serves, ByDevice) else serves
        return stage.settings_model if stage else None

    def resolve(self) -> None:
        """Once: what `\\${` left behind must not be taken for an interpolation."""
        if not self._resolved and any(interpolations(self.tree)):
            self._resolved = True
            defaults = {key: defaults_of(model) for key in self.tree if (model := self._model(key))}
            scope = merge(self._rewriter.aliases, merge(defaults_of(LaunchSettings) | defaults, self.tree))
            self.tree, faults = resolve(self.tree, scope, self.choices)
            self.faults += faults

    def _validate(self, model: type[Any], data: object, key: str, siblings: Sequence[str] = ()) -> Any:
        settings, faults = validate_section(model, data, key, siblings)
        unresolved = {fault.key for fault in self.faults}
        self.faults += [fault for fault in faults if fault.key not in unresolved]
        return settings

    def _validate_own(self, key: str, selector: str | None) -> Any:
        """A section that a cluster or a stage owns, less the key that chose its class."""
        data, model = self.tree.get(key), self._model(key)
        if isinstance(data, dict):
            data = {name: value for name, value in data.items() if name != selector}
            if model and isinstance(data.get(key), dict) and key not in model.model_fields:
                cure = "If it comes from a `defaults` list, end that entry with @_here_"
                self.faults.append(Fault(f"{key}.{key}", "lies one level too deep", cure))
                return None
        return model and self._validate(model, data, key)

    def validate(self) -> Checked:
        self.resolve()
        self._resolved = True
        self._rewriter.finish(self.tree)
        stage_keys = [key for key in self.tree if key not in {*_LAUNCH_KEYS, "cluster"} and entry_for(key)]
        top = {key: value for key, value in self.tree.items() if key not in (*stage_keys, "cluster")}
        groups = ["cluster", "pipeline", SCRIPT_KEY, *map(config_key, STAGES.built_in)]
        launch = self._validate(LaunchSettings, top, "", groups)
        at_fault = self._faulty_sections()
        if launch is None and not at_fault & {"instance", "instance_type", "git", "container"}:
            launch, _ = validate_section(
                LaunchSettings, {k: v for k, v in top.items() if k not in at_fault}, ""
            )

        cluster_name = self._cluster_name()
        if cluster_name not in CLUSTERS:
            cure = suggest(cluster_name, CLUSTERS.names())
            self.faults.append(Fault("cluster.cluster_type", "there is no such back end", cure, cluster_name))
        cluster_settings = self._validate_own("cluster", "cluster_type")

        wanted = dict(self._stage_keys(launch.stages if launch else None))
        stages = [self._stage(name, key) for name, key in wanted.items()]
        warnings = list(self._rewriter.warnings)
        for key in stage_keys:
            if key not in wanted.values() and (key in self.typed_keys or not self._is_preset(key)):
                self._stage(key, key)
                warnings.append(f"{key} is configured, but no stage of this run uses it; see `stages`.")
        faults = self._rewriter.as_typed([*self._rewriter.faults, *self.faults])
        if launch is None or cluster_name not in CLUSTERS:
            raise ConfigError(faults)
        cluster_class = CLUSTERS[cluster_name]
        config = Config(
            launch=launch,
            cluster_name=cluster_class.name,
            cluster=cluster_class(cluster_settings or cluster_class.settings_model.model_construct()),
            stages=tuple(filter(None, stages)),
            choices=self.choices,
            warnings=tuple(warnings),
            typed=self._typed,
        )
        complete = all(stages) and cluster_settings is not None and "stages" not in self._faulty_sections()
        return Checked(config, tuple(faults), complete)

    def _faulty_sections(self) -> set[str]:
        return {fault.key.partition(".")[0] for fault in self.faults}

    def _is_preset(self, key: str) -> bool:
        """Whether a section is there without the user's doing: the default recipe, or a pipeline's choice."""
        return bool(self.choices.get("pipeline")) or (
            key == "recipes" and self.choices.get(key) == "tiny/pretrain"
        )

    def _stage_keys(self, names: Sequence[str] | None) -> Iterator[tuple[str, str]]:
        if self.tree.get(SCRIPT_KEY):
            if names is not None:
                cure = "Drop one. To put a script into a pipeline, list the stage `custom`, which has the same keys"
                self.faults.append(
                    Fault("stages", f"conflicts with {SCRIPT_KEY}, which runs alone", cure, list(names))
                )
            yield "training", SCRIPT_KEY
            return
        if names == ():
            self.faults.append(Fault("stages", "is empty", "List at least one stage"))
        for name, count in Counter(("training",) if names is None else names).items():
            if count > 1:
                self.faults.append(
                    Fault("stages", "is listed twice", "A stage runs once in a run; remove one", name)
                )
            if name in STAGES:
                yield name, config_key(name)
            else:
                self.faults.append(
                    Fault("stages", "there is no such stage", suggest(name, STAGES.names()), name)
                )

    def _stage(self, name: str, key: str) -> StageConfig | None:
        entry, serves = entry_for(key), self._serves(key)
        family = self._family(key, entry) if isinstance(entry, ByFamily) else None
        if isinstance(entry, ByFamily) and family and serves is None:
            self.faults.append(unknown_family(key, family, entry, self.choices.get(key) or family))
        settings = self._validate_own(key, "family" if family else None)
        return StageConfig(name, key, serves, settings, family) if serves and settings else None
