"""Lists, for the plan, which of the user's files are trained on, held out and left out."""

import os

from launcher.settings.data_source import DataSource
from launcher.settings.files import formats
from launcher.settings.files.splits import UNKNOWN_FORMAT, FileSplits
from launcher.workloads.data import folders
from launcher.workloads.data.prepared import is_prepared
from launcher.workloads.stage_run import WorkloadError
from validations.errors import abbreviate

_MOST_FILES = 2000


def describe_files(source: DataSource, use: str = "trained on") -> list[str]:
    """Returns a few lines, however large a folder is, and none for a location that this machine cannot see."""
    lines = []
    for key, location, _ in source.places():
        split = "validation" if key == "val_dir" else "train"
        if not location.startswith("/") or is_prepared(location):
            continue
        try:
            files = _divide(location, split)
        except folders.TooManyFilesError:
            lines.append(f"{location} has over {_MOST_FILES:,} files; the job names those that it leaves out")
        except (WorkloadError, OSError) as error:
            if os.path.isdir(location):
                lines.append(str(error))
        else:
            if split == "train" and source.val_dir:
                files.left_out |= dict.fromkeys(files.validation, "val_dir takes its place")
                files.validation = []
            sides = {use: files.train, "held out": files.validation}
            lines += [f"{label}: {abbreviate(paths)}" for label, paths in sides.items() if paths]
            if files.train and source.val_share and not (files.validation or source.val_dir):
                lines.append(f"held out: {source.val_share * 100:g}% of those records")
            lines += folders.left_out_lines(files.left_out)
    return lines


def _divide(location: str, split: str) -> FileSplits:
    if not os.path.isfile(location):
        return folders.divide(location, split, _MOST_FILES)[1]
    division = FileSplits()
    if formats.format_of(location) or folders.is_bare_text(location):
        division.add(os.path.basename(location), split)
    else:
        division.left_out[os.path.basename(location)] = UNKNOWN_FORMAT
    return division
