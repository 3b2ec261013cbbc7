"""Runs commands on a machine that sees the jobs' files: this one, or a login node."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from launcher.bootstrap.ssh import server


class Done(NamedTuple):
    status: int
    output: str
    errors: str


class Machine:
    """This is the launcher's own machine. ssh/connection.py has the other kind."""

    where = "here"

    @property
    def python(self) -> str:
        return sys.executable

    def run(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        say: Callable[[str], object] | None = None,
    ) -> Done:
        """Runs a command with these variables added. `say` gets each line of its standard error as it comes."""
        return Done(*server.run(command, env or {}, say))

    def has(self, program: str) -> bool:
        return bool(shutil.which(program))

    def exists(self, path: str) -> bool:
        return os.path.exists(path)
