"""Keeps `turns.json`, in which the runner tells `status` what the stages' own records cannot."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from launcher.agent.files import read_json, write_atomically

FILE = "turns.json"


class Noted(NamedTuple):
    over: Sequence[str]
    """These stages have no agent left, or will never get one."""
    short_of_devices: Sequence[str]
    """These stages would start now, if others did not hold the devices."""


def write(run_dir: Path, noted: Noted) -> None:
    with suppress(OSError):  # a full disk makes `status` lag, and must not end the stages
        write_atomically(run_dir / FILE, json.dumps(noted._asdict()) + "\n")


def read(run_dir: Path) -> Noted:
    saved = read_json(run_dir / FILE)
    return Noted(*(saved.get(name, ()) for name in Noted._fields))
