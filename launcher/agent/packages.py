"""Fails, and names them all, if the job's Python lacks packages that its stage needs. It imports none of them.

run.sh calls it before the stage's command: python -m launcher.agent.packages REQUIREMENT ...
"""

from __future__ import annotations

import importlib.util
import re
import sys
from contextlib import suppress

from launcher.agent.deadlines import deadline

_MODULES = {"pyyaml": "yaml", "optimum-neuron": "optimum.neuron"}


def is_present(requirement: str) -> bool:
    name = re.split(r"[^\w.-]", requirement)[0]
    with suppress(ImportError, ValueError):
        if importlib.util.find_spec(_MODULES.get(name, name.replace("-", "_"))):
            return True
    # This is slower, but finds a package whose module has another name.
    from importlib import metadata

    return any(True for _ in metadata.distributions(name=name))


def main() -> None:
    with deadline():
        missing = [requirement for requirement in sys.argv[1:] if not is_present(requirement)]
    if missing:
        sys.exit(f"error: the job's Python, {sys.executable}, lacks packages: {', '.join(missing)}")


if __name__ == "__main__":
    main()
