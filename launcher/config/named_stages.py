"""Gives each named stage its section: its own keys, over those of its class or of a config that it chose."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from launcher.config.compose import Composed
from launcher.config.layers import Layer, Layers, Source
from launcher.config.overrides import Override, ValueKind
from launcher.config.stage_names import Listed, read_stages
from launcher.settings.base import INHERITS_KEY
from launcher.settings.dotted import Tree, copy_tree, get, is_under, items, merge, pop, put
from validations.errors import Fault
from validations.types import spell, unspell


class NamedStages:
    """Knows a draft's named stages before any override is applied, since an override's type follows from its stage."""

    def __init__(self, composed: Composed, overrides: Sequence[Override]) -> None:
        self.faults: list[Fault] = []
        entries = _entries(_value_after(composed.tree, overrides, "stages"))
        listed, _ = read_stages(entries, composed.choices)
        self.by_name = {stage.name: stage for stage in listed if stage.is_named}
        self._refused = {Listed.parse(entry).name for entry in entries if "@" in entry} - set(self.by_name)
        choosing = [override for override in overrides if self._chooses(override)]
        self.overrides = [override for override in overrides if override not in choosing]
        """These are the overrides that set values."""
        self.composed = self._with_choices(composed, choosing)
        self.heirs = {name: stage.class_key for name, stage in self.by_name.items() if self._inherits(stage)}
        """Maps the name of each stage that inherits to the key of its class."""

    def _chooses(self, override: Override) -> bool:
        is_value = override.deletes or override.text.startswith("{")
        return override.key in self.by_name and not is_value

    def _with_choices(self, composed: Composed, choosing: Sequence[Override]) -> Composed:
        """Reads `before=llama/mmlu` as `evaluation@before=llama/mmlu`, which only `stages` makes plain."""
        if not choosing or not composed.with_selections:
            return composed
        if composed.resumes:
            cure = "Set single keys, or launch a new run"
            problem = "chooses a whole config, and a run keeps its own"
            self.faults += [Fault(override.key, problem, cure, override.text) for override in choosing]
            return composed
        chosen = composed.with_selections(
            tuple(replace(o, key=f"{self.by_name[o.key].class_key}@{o.key}") for o in choosing)
        )
        sections = {override.key: chosen.tree.get(override.key) for override in choosing}
        return replace(chosen, tree=composed.tree | sections)

    def _inherits(self, stage: Listed) -> bool:
        key = f"{stage.name}.{INHERITS_KEY}"
        said = unspell(_value_after(self.composed.tree, self.overrides, key, ValueKind.OTHER))
        if not isinstance(said, bool | None):
            self.faults.append(Fault(key, "must be true or false", "", said))
        return said is not False and not self._own_choice(stage)

    def _own_choice(self, stage: Listed) -> str | None:
        return self.composed.choices.get(f"{stage.class_key}@{stage.name}")

    @property
    def choices(self) -> dict[str, str | None]:
        """Returns the choice for each group, and under each stage's name the config that it starts from."""
        choices = dict(self.composed.choices)
        for name, stage in self.by_name.items():
            choices[name] = choices.get(stage.class_key) if name in self.heirs else self._own_choice(stage)
        return choices

    def composed_section(self, name: str) -> Tree:
        """Returns a stage's section as the files give it."""
        keys = filter(None, (self.heirs.get(name), name))
        first, *rest = (s if isinstance(s := self.composed.tree.get(key), dict) else {} for key in keys)
        return dict(merge(first, rest[0]) if rest else first)

    def inherit(self, tree: Tree, layers: Sequence[Layer]) -> list[Layer]:
        """Lays each class's section beneath those of its heirs, in place. Returns the layers that this adds."""
        added = []
        for name in self.by_name:
            key, own = self.heirs.get(name), {} if tree.get(name) is None else tree[name]
            inherited = tree[key] if key and isinstance(tree.get(key), dict) else {}
            tree[name] = copy_tree(merge(inherited, own))
            added += [Layer(one.source, {name: one.tree[key]}) for one in layers if key and key in one.tree]
        return added

    def finish(self, tree: Tree, typed: Tree) -> None:
        """Marks the sections as whole, and takes out those of named stages that this run does not list."""
        for name in self.by_name:
            put(tree, f"{name}.{INHERITS_KEY}", False)
        known = {stage.name: stage for stage in self._once_named()}
        for group in self.composed.selected:
            class_key, _, name = group.partition("@")
            if (stage := self.by_name.get(name)) and stage.class_key != class_key:
                cure = f"Choose its config with {name}=..."
                self.faults.append(Fault(group, f"`stages` lists {name} as {stage}", cure))
                tree[name] = {}
        marked = [key for key in tree if get(tree[key], INHERITS_KEY) is not None]
        for name in [name for name in (*known, *marked) if name not in self.by_name]:
            is_chosen = any(group.endswith(f"@{name}") for group in self.composed.selected)
            if (name in typed or is_chosen) and name not in self._refused:
                cure = f"Remove it, or add {known.get(name, f'CLASS@{name}')} to `stages`"
                self.faults.append(Fault(name, "is configured, but no stage of this run has that name", cure))
            pop(tree, name)

    def _once_named(self) -> Iterator[Listed]:
        """Yields the named stages that the files list or that a config was chosen for."""
        chosen = (_as_entry(group) for group in self.composed.choices if "@" in group)
        for entry in (*_entries(self.composed.tree.get("stages")), *chosen):
            yield from (s for s in read_stages([entry], self.composed.choices)[0] if s.is_named)

    def origin(self, key: str, layers: Layers) -> str:
        """Returns the key as the user wrote it: `evaluation.x` where `before.x` is only inherited."""
        name, _, rest = key.partition(".")
        if name not in self.heirs or not rest or layers.source(key) in (None, Source.SHIPPED):
            return key
        is_own = get(self.composed.tree, key) is not None or any(
            is_under(key, [o.key]) or is_under(o.key, [key]) for o in self.overrides
        )
        return key if is_own else f"{self.heirs[name]}.{rest}"

    def passed_over(self, typed: Tree) -> Iterator[str]:
        """Warns where a class's key is typed, and a stage keeps the whole section that was saved with its run."""
        saved = Layers([layer for layer in self.composed.layers if layer.source is Source.SAVED])
        for name, stage in self.by_name.items():
            key = stage.class_key
            is_changed = key in typed or key in self.composed.selected
            if is_changed and name not in typed and saved.source(name) and not self.composed.resumes:
                yield f"{name} keeps its saved settings, and may no longer compare with {key}. Set {name}.KEY."


def _as_entry(group: str) -> str:
    return f"training@{group.removeprefix('recipes@')}" if group.startswith("recipes@") else group


def _entries(stages: object) -> list[str]:
    return [spell(entry) for entry in items(stages) if not isinstance(entry, dict | list)]


def _value_after(
    tree: Tree, overrides: Sequence[Override], key: str, kind: ValueKind = ValueKind.TEXT_LIST
) -> object:
    """Returns the value that the overrides will leave under one key. The draft reports those that cannot apply."""
    top = key.partition(".")[0]
    part = copy_tree({top: tree.get(top)})
    for override in overrides:
        if is_under(key, [override.key]) or is_under(".".join(override.path), [key]):
            with suppress(ValueError):
                override.apply(part, kind, lambda path: True)
    return get(part, key)
