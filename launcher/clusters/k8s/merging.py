"""Merges one manifest fragment into another."""

from copy import deepcopy
from typing import Any


def merged(base: Any, patch: Any) -> Any:
    """Null removes a key. Lists grow, except that items with the same identity merge."""
    if isinstance(base, dict) and isinstance(patch, dict):
        both = {**base, **{key: merged(base.get(key), value) for key, value in patch.items()}}
        return {key: value for key, value in both.items() if value is not None}
    if isinstance(base, list) and isinstance(patch, list) and all(isinstance(item, dict) for item in patch):
        items = {_identity(item): item for item in base}
        for item in patch:
            items[_identity(item)] = merged(items.get(_identity(item)), item)
        return list(items.values())
    return deepcopy(patch)


def _identity(item: Any) -> str:
    return repr(item.get("mountPath") or item.get("name") or item if isinstance(item, dict) else item)
