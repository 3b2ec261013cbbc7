"""Reads and changes plain config data by dotted key, before anything is known of its shape."""

from collections.abc import Callable, Hashable, Iterable
from copy import deepcopy
from typing import Any

Tree = dict[str, Any]


def get(tree: Any, key: str) -> Any:
    for name in filter(None, key.split(".")):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def has(tree: Tree, key: str) -> bool:
    parent, _, name = key.rpartition(".")
    section = get(tree, parent)
    return isinstance(section, dict) and name in section


def pop(tree: Tree, key: str) -> Any:
    parent, _, name = key.rpartition(".")
    return get(tree, parent).pop(name) if has(tree, key) else None


def put(tree: Tree, key: str, value: object) -> None:
    """Sets a key, and creates its sections. A value in place of a section stays, for validation to refuse."""
    *parents, name = key.split(".")
    for parent in parents:
        if tree.get(parent) is None:
            tree[parent] = {}
        if not isinstance(tree := tree[parent], dict):
            return
    tree[name] = value


def items(value: object) -> list[Any]:
    """Returns a list's items, or one bare item, without the empty ones."""
    return [item for item in (value if isinstance(value, list) else [value]) if item not in (None, "")]


def extend(tree: Tree, key: str, more: list[Any]) -> None:
    if more:
        put(tree, key, items(get(tree, key)) + more)


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Returns whether the dotted key is one of `sections`, or lies below one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(child, change) for key, child in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(child, change) for child in tree]
    return change(tree)


def copy_tree(tree: Any) -> Any:
    """Returns a copy in which no two keys share a section, as they do after a YAML alias and a `deepcopy`."""
    return map_leaves(tree, lambda leaf: leaf)


def merge(
    under: Any,
    over: Any,
    *,
    empty_clears: bool = False,
    identity: Callable[[Any], Hashable] | None = None,
) -> Any:
    """Returns `under` with `over` laid on it. Mappings merge key by key, and any other value replaces.

    With `empty_clears`, `{}` replaces a mapping too. With `identity`, `over` is a patch in the manner of Kubernetes:
    null removes a key, and a list of mappings grows, except that items with the same identity merge.
    """

    def visit(under: Any, over: Any) -> Any:
        if isinstance(under, dict) and isinstance(over, dict) and (over or not empty_clears):
            both = under | {key: visit(under.get(key), value) for key, value in over.items()}
            return {key: value for key, value in both.items() if value is not None} if identity else both
        if not identity:
            return over
        if isinstance(under, list) and isinstance(over, list) and all(isinstance(one, dict) for one in over):
            by_identity = {identity(item): item for item in under}
            for item in over:
                by_identity[identity(item)] = visit(by_identity.get(identity(item)), item)
            return list(by_identity.values())
        # One patch serves many manifests, which must not share its parts.
        return deepcopy(over)

    return visit(under, over)


def without_nulls(tree: Tree) -> Tree:
    return {
        key: without_nulls(value) if isinstance(value, dict) else value
        for key, value in tree.items()
        if value is not None
    }
