"""Lays the site's defaults over our own configs, and beneath the user's files and the command line."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.clusters.registry import CLUSTERS
from launcher.config.compose import Composed
from launcher.config.hyperpod import CLUSTER_TYPE, TYPE_KEYS, back_end, trainer_of
from launcher.config.keys import fields_of
from launcher.config.layers import Layer, Layers, Source
from launcher.config.overrides import Override
from launcher.config.site import Site
from launcher.settings.base import SCRIPT_KEY
from launcher.settings.dotted import Tree, copy_tree, get, merge
from launcher.stages.registry import FEEDBACK_STAGES

_OF_A_CONTAINER = ("container", "container_mounts")
_OF_THE_NODES = ("instance", "instance_type", "python")
"""These keys describe the site's cluster, and not the machine that `cluster=local` runs on."""


def with_site(composed: Composed, overrides: Sequence[Override]) -> Composed:
    """Returns the config with the site's keys in it. A run that is resumed keeps to what it has saved."""
    if composed.site is None or composed.resumes:
        return composed
    layers, again = list(composed.layers), composed.with_selections
    own = _unset(_applying(composed.site, composed, overrides), composed.tree, Layers(composed.layers))
    for key, value in own.items():
        shipped = (n for n, one in enumerate(layers, 1) if one.source is Source.SHIPPED and key in one.tree)
        layers.insert(max(shipped, default=0), Layer(Source.SITE, {key: value}))
    return replace(
        composed,
        tree=merge(composed.tree, copy_tree(own)),
        layers=tuple(layers),
        with_selections=again and (lambda more: with_site(again(more), overrides)),
    )


def _applying(site: Site, composed: Composed, overrides: Sequence[Override]) -> Tree:
    """Returns the site's keys without those that would change what kind of run this is, or are for another kind."""
    tree = {key: value for key, value in site.values.items() if key not in (*composed.choices, CLUSTER_TYPE)}
    tree |= site.sections
    if not composed.tree.get(SCRIPT_KEY) and all(override.path[0] != SCRIPT_KEY for override in overrides):
        tree.pop(SCRIPT_KEY, None)
    elif "stages" in tree:
        del tree["stages"]
    if composed.choices.get("pipeline"):
        tree.pop("stages", None)
    if isinstance(recipe := composed.tree.get("recipes"), dict) and "recipes" in site.sections:
        is_ours = not trainer_of(recipe, {}, "recipes")
        tree["recipes"] = {
            key: value
            for key, value in site.sections["recipes"].items()
            if (key in recipe or key not in FEEDBACK_STAGES if is_ours else key == "run")
        }

    chosen, theirs = _back_end_of(composed), site.cluster
    section = {key: value for key, value in tree.pop("cluster", {}).items() if key != CLUSTER_TYPE}
    is_elsewhere = theirs and chosen != back_end(theirs) and composed.choices.get("cluster") != theirs
    if theirs is None:
        section = {key: value for key, value in section.items() if not _is_for_another(key, chosen)}
    elif is_elsewhere:
        section = {}
    if chosen == "local":
        foreign = (*_OF_A_CONTAINER, *(_OF_THE_NODES if is_elsewhere else ()))
        tree = {key: value for key, value in tree.items() if key not in foreign}
    return tree | ({"cluster": section} if section else {})


def _back_end_of(composed: Composed) -> str:
    cluster = composed.tree.get("cluster")
    in_files = cluster if isinstance(cluster, str) else get(cluster, CLUSTER_TYPE)
    typed = next(filter(None, map(composed.selected.get, TYPE_KEYS)), None)
    return back_end(typed or in_files or composed.tree.get(CLUSTER_TYPE) or "local")


def _is_for_another(key: str, chosen: str) -> bool:
    def has_it(name: str) -> bool:
        return name in CLUSTERS and key in fields_of(CLUSTERS[name].settings_model)

    return not has_it(chosen) and any(map(has_it, CLUSTERS.names()))


def _unset(defaults: Tree, tree: Tree, layers: Layers, prefix: str = "") -> Tree:
    """Returns those of the defaults that nothing sets, or only a config of ours."""
    found = {}
    for name, value in defaults.items():
        if isinstance(value, dict) and isinstance(tree.get(name), dict):
            found[name] = _unset(value, tree[name], layers, f"{prefix}{name}.")
        elif name not in tree or layers.source(f"{prefix}{name}") is Source.SHIPPED:
            found[name] = value
    return found
