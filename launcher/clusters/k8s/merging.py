"""Merges one manifest fragment into another."""

from typing import Any

from launcher.settings.dotted import merge


def merged(base: Any, patch: Any) -> Any:
    """Null removes a key. Lists grow, except that items with the same identity merge."""
    return merge(base, patch, identity=_identity)


def _identity(item: Any) -> str:
    return repr(item.get("mountPath") or item.get("name") or item if isinstance(item, dict) else item)
