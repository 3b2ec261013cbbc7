"""Reads and changes plain config data by dotted key, before anything is known of its shape."""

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
    """Where a value stands in place of a section, it stays, for validation to refuse."""
    *parents, name = key.split(".")
    for parent in parents:
        if tree.get(parent) is None:
            tree[parent] = {}
        if not isinstance(tree := tree[parent], dict):
            return
    tree[name] = value


def items(value: object) -> list[Any]:
    """A list's items, or one bare item, without the empty ones."""
    return [item for item in (value if isinstance(value, list) else [value]) if item not in (None, "")]


def extend(tree: Tree, key: str, more: list[Any]) -> None:
    if more:
        put(tree, key, items(get(tree, key)) + more)
