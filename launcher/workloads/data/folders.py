"""Finds the files of a folder or a pattern, and gives each a split or a reason to be left out."""

import codecs
import glob
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from launcher.settings.files import formats, splits
from launcher.settings.files.splits import FileSplits
from launcher.workloads.stage_run import WorkloadError
from validations.errors import abbreviate

FORMATS = "Use .jsonl, .json, .csv, .tsv, .parquet, .txt, .md or .rst, plain or as .gz, .zst, .bz2 or .xz"

_HIDDEN = "hidden"
_HIDDEN_NAMES = (".", "__MACOSX", "~$")
_STAGE_REPORT = re.compile(r"report(-node\d+)?\.json")
_SNIFFED_BYTES = 4096


class TooManyFilesError(Exception):
    """There are more files than the caller has time for."""


def divide(location: str, split: str, most_files: int | None = None) -> tuple[str, FileSplits]:
    """Returns the base folder of `location`, and its files by split. `split` is the one that the user asked for."""
    is_folder = os.path.isdir(location)
    folder = location if is_folder else os.path.dirname(re.split(r"[*?[]", location)[0])
    matches = [] if is_folder else _at_most(glob.iglob(location, recursive=True), most_files)
    matches = sorted(match[len(folder) :].strip("/") for match in matches)
    seen = set[str]()
    found = (path for start in ([""] if is_folder else matches) for path in _walk(folder, start, seen))
    paths = list(dict.fromkeys(_at_most(found, most_files)))
    if not paths and not is_folder:
        raise WorkloadError(f"{location} matches no file on this node.")

    ignored = {path: _HIDDEN for path in paths if os.path.basename(path).startswith(_HIDDEN_NAMES)}
    if os.path.isdir(os.path.join(folder, "train")):
        ignored |= dict.fromkeys(filter(_STAGE_REPORT.fullmatch, paths), splits.DESCRIPTION)
    _, others = splits.select_data_files(
        (path for path in paths if path not in ignored), lambda path: is_bare_text(os.path.join(folder, path))
    )
    # What a pattern names is wanted, if it can be read at all.
    wanted = set(filter(formats.format_of, matches))
    left_out = {path: reason for path, reason in (ignored | others).items() if path not in wanted}
    files = [path for path in paths if path not in left_out]
    if not files:
        raise WorkloadError(f"{location} holds no data file. {FORMATS}.")
    division = FileSplits(left_out=left_out)
    if is_folder:
        _divide_by_name(folder, files, split, division)
    else:
        for path in files:
            division.add(path, split)
    return folder, division


def _divide_by_name(folder: str, files: list[str], split: str, division: FileSplits) -> None:
    has_train_folder = os.path.isdir(os.path.join(folder, "train"))
    if has_train_folder:
        sides = {path: side for path in files if (side := splits.split_folder(path))}
        division.left_out |= {path: "outside train/" for path in files if path not in sides}
        files = list(sides)
    else:
        try:
            sides = splits.named_splits(files)
        except splits.AmbiguousSplitError as error:
            raise WorkloadError(
                f"{folder}: {error}. Name the files or their folders train, validation and test; or give "
                f"train_dir and val_dir a file or a pattern each. The pattern {folder}/* takes every file."
            ) from None
    present = {sides.get(path, "train") for path in files}
    if split not in present:
        if has_train_folder or (len(present) > 1 and "train" in sides.values()):
            raise WorkloadError(f"{folder} is divided, and holds no data file for {split}. {FORMATS}.")
        # The user has pointed at these files, and there are no others to take.
        sides = dict.fromkeys(files, split)
    for path in files:
        side = sides.get(path, "train")
        if split == "validation" and side == "train":
            division.left_out[path] = splits.TRAINING_DATA
        else:
            division.add(path, side)


def _at_most(paths: Iterator[str], most: int | None) -> list[str]:
    found = list(itertools.islice(paths, None if most is None else most + 1))
    if most is not None and len(found) > most:
        raise TooManyFilesError
    return found


def _walk(root: str, path: str, seen: set[str]) -> Iterator[str]:
    """Yields files in the order of their names. It enters a folder once, however many links lead to it."""
    whole = os.path.join(root, path)
    if not os.path.isdir(whole):
        yield path
    elif (real := os.path.realpath(whole)) not in seen:
        seen.add(real)
        with os.scandir(whole) as entries:
            names = sorted((entry.name, entry.is_dir()) for entry in entries)
        for name, is_folder in names:
            if is_folder and not name.startswith(_HIDDEN_NAMES):
                yield from _walk(root, os.path.join(path, name), seen)
            else:
                yield os.path.join(path, name)


def is_bare_text(path: str) -> bool:
    """Says whether a file with no extension starts as plain text. JSON needs its extension."""
    if "." in os.path.basename(path) or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(_SNIFFED_BYTES)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(start).lstrip()
    except UnicodeDecodeError:
        return False
    return bool(text) and "\0" not in text and not text.startswith(("{", "[", "%PDF"))


def holds_data(folder: Path) -> bool:
    paths = _walk(str(folder), "", set()) if folder.is_dir() else ()
    return bool(splits.select_data_files(paths, lambda path: is_bare_text(str(folder / path)))[0])


def left_out_lines(left_out: Mapping[str, str]) -> list[str]:
    by_reason = defaultdict(list)
    for path, reason in left_out.items():
        by_reason[reason].append(path)
    return [f"left out ({reason}): {abbreviate(paths)}" for reason, paths in by_reason.items()]


def left_out_warnings(left_out: Mapping[str, str]) -> list[str]:
    """Returns warnings of the files that are left out, except where nobody would mind, as with a README."""
    harmless = (_HIDDEN, splits.DESCRIPTION, splits.TRAINING_DATA)
    return left_out_lines({path: reason for path, reason in left_out.items() if reason not in harmless})
