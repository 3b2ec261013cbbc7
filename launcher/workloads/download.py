"""Downloads a model into `output/`, a data set into `output/train/` and so on, and any other repository."""

import itertools
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from launcher.agent.records import warn
from launcher.settings.data_source import Reading
from launcher.settings.download import (
    SPLIT_FILES_CURE,
    DatasetFiles,
    DownloadSettings,
    Files,
    file_name,
    is_archive,
    without_archive_extension,
)
from launcher.settings.files import splits
from launcher.workloads.data import corpus, folders, hub
from launcher.workloads.data.fetching import fetch, unpack
from launcher.workloads.data.hub import RemotePath
from launcher.workloads.data.records import Records
from launcher.workloads.data.shards import SPLITS, Shard, find_shards, name_shards
from launcher.workloads.data.tasks import Node, Result, Task, digest, run_on_node, with_heartbeat
from launcher.workloads.stage_run import StageRun, WorkloadError, run_workload

Run = StageRun[DownloadSettings]

# Transfers wait for the network, so more than a few at once only earn a rate limit.
_TRANSFERS = 4
_DATASET_FOLDERS = frozenset({"train", "validation", "test", "other"})
_OTHER_WEIGHTS = ("*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.tflite", "*.gguf", "*.pt", "*.pth", "*.ckpt")


def download(run: Run, node: Node) -> None:
    settings = run.settings
    tasks = [
        *_file_tasks(run, "model", _listed(settings.model, "model", is_model=True)),
        *_dataset_tasks(run, settings.dataset),
        *_file_tasks(run, "repository", _listed(settings.repository, settings.repository.repo_type)),
    ]
    node.share(tasks, workers=_TRANSFERS)
    if not node.writes_report:
        return
    totals = Counter[str]()
    for figures in node.collect(tasks):
        totals.update(figures)
    if node.sees_all_shards:
        _check_output(run)
    node.write_report(dict(totals))
    print("fetched " + ", ".join(f"{count} {name}" for name, count in totals.items()))


def _matches(path: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(path, f"{pattern}*" if pattern.endswith("/") else pattern) for pattern in patterns)


def _listed(files: Files, repo_type: str, *, is_model: bool = False) -> list[RemotePath]:
    if not files.hub_name:
        return [RemotePath(file_name(url), url) for url in files.source]
    everything = hub.list_files(files.hub_name, repo_type, files.revision)
    listed = [file for file in everything if not _matches(file.path, files.exclude)]
    if files.include:
        listed = [file for file in listed if _matches(file.path, files.include)]
    elif is_model:
        listed = _model_files(listed)
    if not listed:
        some = ", ".join(file.path for file in everything[:8])
        raise WorkloadError(
            f"no file of {files.hub_name} passes include and exclude. Among its files: {some}."
        )
    return listed


def _model_files(files: list[RemotePath]) -> list[RemotePath]:
    """Returns the config, the tokenizer and one of the several formats in which a repository has its weights."""
    files = [file for file in files if "/" not in file.path or _matches(file.path, ["*chat_templates/"])]
    unwanted = [*_OTHER_WEIGHTS, ".*"]
    if any(_matches(file.path, ["model*.safetensors"]) for file in files):
        unwanted += ["*.bin", "*.bin.index.json", "consolidated*"]
    return [file for file in files if not _matches(file.path, unwanted)]


def _dataset_tasks(run: Run, dataset: DatasetFiles) -> Iterator[Task]:
    if dataset.hub_name and dataset.by_split:
        reading = Reading(**dataset.model_dump(include={"subset", "split", "val_split", "revision"}))
        shards = find_shards(dataset.hub_name, reading, "train")
    elif dataset.sample_size:
        listed = _listed(dataset, "dataset")
        sides = _folders_of(dataset, [file.path for file in listed], is_complete=True)
        shards = [Shard(f.url, Reading(), side) for side in SPLITS for f in listed if sides[f.path] == side]
    else:
        yield from _file_tasks(run, "dataset", _listed(dataset, "dataset"))
        return
    if dataset.sample_size:
        groups = {f"{side}-sample": [shard for shard in shards if shard.split == side] for side in SPLITS}
    else:
        groups = {name: [shard] for name, shard in name_shards(shards).items()}
    for name, group in groups.items():
        if group:
            work = partial(_copy_records, run, Records(group), name, dataset.sample_size)
            yield Task(f"dataset-{name}", work, digest(_choices(dataset)))


def _choices(dataset: DatasetFiles) -> dict[str, object]:
    return dataset.model_dump(exclude=None if dataset.split_files else {"split_files"})


def _folders_of(dataset: DatasetFiles, paths: list[str], *, is_complete: bool) -> dict[str, str]:
    """Returns the folder of `output/` for each file. `is_complete` says that the data set has no other files."""
    archives = {file_name(url) for url in dataset.source if is_archive(url)}.intersection(paths)
    files, left_out = splits.select_data_files(
        (path for path in paths if path not in archives), lambda _: not dataset.sample_size
    )
    if dataset.split_files:
        sides = {}
        for path in files:
            # `train` comes last, so that its pattern may be `*`.
            chosen = (
                s for s in ("test", "validation", "train") if _matches(path, dataset.split_files.get(s, ()))
            )
            if side := next(chosen, None):
                sides[path] = side
            else:
                left_out[path] = "matches nothing in dataset.split_files"
        if is_complete and not archives:
            _require_each_split(dataset, sides.values())
    else:
        names = {path: without_archive_extension(path) for path in (*files, *sorted(archives))}
        try:
            named = splits.named_splits(list(names.values()))
        except splits.AmbiguousSplitError as error:
            raise WorkloadError(f"{error}. {SPLIT_FILES_CURE}.") from None
        sides = {path: named.get(name, "train") for path, name in names.items()}
        if is_complete and "train" not in sides.values():
            sides = dict.fromkeys(sides, "train")
    tests = {path: splits.TEST_DATA for path, side in sides.items() if side == "test"}
    for line in folders.left_out_warnings(left_out | tests):
        warn(f"dataset: {line}")
    return {path: sides.get(path, "other") for path in paths}


def _require_each_split(dataset: DatasetFiles, found: Collection[str]) -> None:
    """Raises if a pattern matches nothing, since the files that it meant would silently land in another split."""
    if missing := [side for side in dataset.split_files if side not in found]:
        raise WorkloadError(f"dataset.split_files.{missing[0]} matches no data file. Mend or remove it.")


def _copy_records(run: Run, records: Records, name: str, limit: int | None) -> Result:
    side, counter = records.shards[0].split, itertools.count()
    taken = zip(itertools.islice(with_heartbeat(run, records), limit), counter, strict=False)
    files = corpus.write_shard(
        run.output_dir, name, ((side, corpus.json_line(record)) for record, _ in taken)
    )
    return Result(files, {**_sizes(files), f"{side} records": next(counter)})


def _file_tasks(run: Run, part: str, listed: list[RemotePath]) -> Iterator[Task]:
    paths, dataset = [file.path for file in listed], run.settings.dataset
    if outside := [path for path in paths if Path(path).is_absolute() or ".." in Path(path).parts]:
        raise WorkloadError(
            f"the {part} lists {outside[0]}, which lies outside its folder. Use another source."
        )
    if part == "dataset":
        places = _folders_of(dataset, paths, is_complete=True)
    else:
        places = dict.fromkeys(paths, "" if part == "model" else part)
    # An archive within a repository on the hub is one of its files, and stays as it is.
    from_urls = not getattr(run.settings, part).hub_name
    for file in listed:
        name = f"{part}-{Path(file.path).name[:60]}-{digest(file.path)[:8]}"
        if from_urls and is_archive(file.url):
            within = file.path.partition(".")[0] if len(listed) > 1 and part != "model" else ""
            work = partial(_fetch_archive, run, file, part, places[file.path], within)
        else:
            work = partial(_fetch_file, run, file, places[file.path])
        depends_on: list[object] = [file.url.partition("?")[0], file.sha256]
        if part == "dataset" and dataset.split_files:
            depends_on.append(dataset.split_files)
        yield Task(name, work, depends_on)


def _target(run: Run, folder: str, path: str) -> Path:
    """Returns where the file belongs, and deletes a copy that an earlier attempt put in another split."""
    if folder in _DATASET_FOLDERS:
        for other in _DATASET_FOLDERS - {folder}:
            (run.output_dir / other / path).unlink(missing_ok=True)
    return run.output_dir / folder / path


def _fetch_file(run: Run, remote: RemotePath, folder: str) -> Result:
    target = _target(run, folder, remote.path)
    fetch(run, remote, target)
    return Result([target], _sizes([target]))


def _fetch_archive(run: Run, remote: RemotePath, part: str, folder: str, within: str) -> Result:
    scratch = run.output_dir / f".unpacking-{part}-{digest(remote.path)[:8]}"
    fetch(run, remote, scratch / remote.path)
    unpacked = unpack(run, scratch / remote.path, scratch / "files")
    paths = {path: (within / path).as_posix() for path in unpacked}
    # What `test.zip` holds is test data, whatever its names.
    if part == "dataset" and folder not in ("validation", "test"):
        sides = _folders_of(run.settings.dataset, list(paths.values()), is_complete=not within)
    else:
        sides = dict.fromkeys(paths.values(), folder)
    places = {path: _target(run, sides[name], name) for path, name in paths.items()}
    # Links first, and as copies, since what they point to is about to move.
    for path in sorted(places, key=lambda path: not unpacked[path].is_symlink()):
        places[path].parent.mkdir(parents=True, exist_ok=True)
        (shutil.copyfile if unpacked[path].is_symlink() else shutil.move)(unpacked[path], places[path])
    shutil.rmtree(scratch)
    return Result(list(places.values()), _sizes(list(places.values())))


def _sizes(files: list[Path]) -> dict[str, int]:
    return {"files": len(files), "bytes": sum(file.stat().st_size for file in files)}


def _check_output(run: Run) -> None:
    """Checks the output, since it is cheaper to fail here than on the accelerators that wait for it."""
    settings, output = run.settings, run.output_dir
    if settings.model.source and not settings.model.include and not (output / "config.json").exists():
        raise WorkloadError("the model has no config.json. Add it to model.source, or use repository.source.")
    if not settings.dataset.sample_size:
        _require_each_split(settings.dataset, [folder.name for folder in output.glob("*")])
    if settings.dataset.source and not folders.holds_data(output / "train"):
        raise WorkloadError(
            "the data set brought no JSON, CSV, Parquet or text file with records. "
            "Check dataset.source and dataset.split_files, or use repository.source for other files."
        )


def main() -> None:
    run_workload(DownloadSettings, partial(run_on_node, download))


if __name__ == "__main__":
    main()
