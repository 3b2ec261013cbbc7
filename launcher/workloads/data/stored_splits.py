"""Checks the splits of a run whose checkpoint has no data.json. It chose them by any word in a file's name."""

import os
import re

from launcher.settings.files.splits import SPLIT_WORDS
from launcher.workloads.data import folders
from launcher.workloads.stage_run import WorkloadError
from validations.errors import abbreviate

_WAS_READ = re.compile(
    r"(.*/)?(?!(readme|licen[sc]e|notice|changelog|dataset_infos?)\.(md|txt|json)$|\.|~\$)"
    r"[^/]*\.(jsonl|ndjson|json|csv|tsv|parquet|txt|text|md)(\.(gz|zst|zstd|bz2|xz))?",
    re.IGNORECASE,
)


def require_same_files(location: str, split: str) -> None:
    """Raises if a file of the folder would now be in another split than when such a run began."""
    if not os.path.isdir(location):
        return
    _, now = folders.divide(location, split)
    sides = dict.fromkeys(now.train, "train") | dict.fromkeys(now.validation, "validation")
    before = _sides_by_word(
        location, [path for path in (*sides, *now.left_out) if _WAS_READ.fullmatch(path)], split
    )
    if moved := sorted(path for path in before | sides if before.get(path) != sides.get(path)):
        raise WorkloadError(
            f"{location}: this run began with {abbreviate(moved)} in another split, or left out. "
            "Start a new run, or move the files into train/, validation/ and test/ as the run had them."
        )


def _sides_by_word(folder: str, paths: list[str], split: str) -> dict[str, str]:
    known = {word: side for word, side in SPLIT_WORDS.items() if word != "evaluation"}
    if os.path.isdir(os.path.join(folder, "train")):
        sides = {path: known.get(re.split(r"[/.]", path)[0], "") for path in paths}
    else:
        words = {path: re.findall(r"[a-z]+", path.lower()) for path in paths}
        named = {path: next((known[w] for w in its if w in known), "") for path, its in words.items()}
        is_divided = "train" in named.values()
        sides = {path: side if is_divided and side else "train" for path, side in named.items()}
        if split not in sides.values():
            return dict.fromkeys(paths, split)
    return {path: side for path, side in sides.items() if side in (split, "validation")}
