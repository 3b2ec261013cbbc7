"""Tells which of a run's rendered files were edited by hand, so that `resume` writes over none of them."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from launcher.agent.files import read_json
from launcher.agent.privacy import SOURCES_FILE
from launcher.agent.records import WARNINGS_FILE
from launcher.agent.spec import SPEC_FILE
from validations.errors import Fault, refuse

DIGESTS_FILE = "rendered.json"

_RECORDS = (SOURCES_FILE, SPEC_FILE, WARNINGS_FILE)
_COMMAND_LOG = "launcher_cmd.log"
_CLOCK_SLACK_SECONDS = 1


def digests(files: Mapping[str, str]) -> str:
    """Returns the text of `DIGESTS_FILE` for these rendered files."""
    found = {name: _digest(_encoded(text)) for name, text in files.items() if _is_for_editing(name)}
    return json.dumps(found, indent=2) + "\n"


def edits_to_keep(folder: Path, files: Mapping[str, str]) -> set[str]:
    """Returns those of `files` that were edited and need no other change, and refuses an edited one that does."""
    recorded = read_json(folder / DIGESTS_FILE)
    kept, faults = set(), []
    for name, text in files.items():
        if not _is_for_editing(name) or not (folder / name).is_file():
            continue
        present, new = _digest((folder / name).read_bytes()), _digest(_encoded(text))
        if present in (new, recorded.get(name)):
            continue
        if recorded.get(name) == new:
            kept.add(name)
        elif name in recorded or _is_newer_than_the_launch(folder, name):
            problem = "has been edited, and this resume has to write it anew"
            cure = (
                "Give the change as an override, such as pre_script or env_vars, and delete the file. "
                "To edit the new one instead, delete it, resume with --no-submit, edit it, and `submit`"
            )
            faults.append(Fault(str(folder / name), problem, cure))
    refuse(faults)
    return kept


def _is_for_editing(name: str) -> bool:
    path = PurePosixPath(name)
    return name == "submit.sh" or (len(path.parts) > 1 and path.name not in _RECORDS)


def _is_newer_than_the_launch(folder: Path, name: str) -> bool:
    """Detects an edit by times: the log is written after the scripts, and a copy renews a whole folder's."""
    file = folder / name
    untouched = (folder / _COMMAND_LOG, file.with_name(SPEC_FILE))
    times = [path.stat().st_mtime for path in untouched if path.exists()]
    return bool(times) and file.stat().st_mtime > max(times) + _CLOCK_SLACK_SECONDS


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
