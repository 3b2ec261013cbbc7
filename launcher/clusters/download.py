"""Brings a stage's files from another machine to its folder here."""

import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.agent.files import file_lock
from launcher.bootstrap import file_stream
from validations.errors import ClusterError


def download_stage(remote: file_stream.Remote, source: str, tops: Sequence[str], folder: Path) -> None:
    """Copies these files and folders of `source`, and warns of each name that is left out."""
    try:
        with file_lock(folder, required=False):
            left_out = file_stream.Download(remote, source, tops, folder).run()
    except (file_stream.CutError, OSError) as error:
        problem = str(error).rstrip(".")
        raise ClusterError(
            f"cannot fetch {folder.name}: {problem}. Fetch again; it goes on where it stopped."
        ) from error
    for name, why in left_out.items():
        line = f"warning: {folder.name}/{name} was not fetched: {why}"
        print(line.encode(errors="backslashreplace").decode(), file=sys.stderr)
