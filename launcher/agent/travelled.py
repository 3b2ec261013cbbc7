"""Names the place of an input that has travelled to a cluster: `<results>/.inputs/<stamp>/<its own path>`."""

from __future__ import annotations

import re
from typing import Any

INPUTS = ".inputs"

_PREFIX = re.compile(rf"/.*/{re.escape(INPUTS)}/[0-9a-f]{{20}}(?=/)")


def original(value: Any) -> Any:
    """Returns the path on the launching machine for that of such a copy, and any other value as it is."""
    found = _PREFIX.match(value) if isinstance(value, str) else None
    return value[found.end() :] if found else value
