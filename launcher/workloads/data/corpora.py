"""Locates the shards of the Pile and mC4."""

import re
from pathlib import Path

from launcher.settings.data_preparation import MC4, Pile
from launcher.settings.data_source import Reading, is_hub_name
from launcher.workloads.data import hub
from launcher.workloads.data.shards import Shard
from launcher.workloads.stage_run import WorkloadError

_MC4_FOLDER = "multilingual"
_MC4_FILE = re.compile(r"c4-([a-z]+(?:-Latn)?)(-validation)?\.tfrecord-\d+-of-\d+\.json\.gz$")


def _shard_location(corpus: Pile | MC4, path: str) -> str:
    if is_hub_name(corpus.source):
        return hub.hub_url(corpus.source, "dataset", corpus.revision, path)
    return f"{corpus.source.rstrip('/')}/{path}"


def pile_shards(pile: Pile, reading: Reading) -> list[Shard]:
    if is_hub_name(pile.source):
        hub.use_saved_login()
    shards = [Shard(_shard_location(pile, f"train/{number:02}.jsonl.zst"), reading) for number in pile.shards]
    if pile.validation:
        shards.append(Shard(_shard_location(pile, "val.jsonl.zst"), reading, "validation"))
    for shard in shards:
        if shard.location.startswith("/") and not Path(shard.location).is_file():
            raise WorkloadError(f"{shard} is missing. Check pile.source, pile.shards and pile.validation.")
    return shards


def mc4_shards(mc4: MC4, reading: Reading) -> list[Shard]:
    if is_hub_name(mc4.source):
        paths = hub.list_folder(mc4.source, mc4.revision, _MC4_FOLDER)
    else:
        paths = [f"{_MC4_FOLDER}/{file.name}" for file in Path(mc4.source, _MC4_FOLDER).glob("c4-*")]
    found: dict[tuple[str, bool], list[str]] = {}
    for path in sorted(paths):
        if match := _MC4_FILE.search(path):
            found.setdefault((match[1], bool(match[2])), []).append(_shard_location(mc4, path))
    shards = []
    for language in dict.fromkeys(mc4.languages):
        if (language, False) not in found:
            raise WorkloadError(
                f"{mc4.source} has no {_MC4_FOLDER}/c4-{language}.tfrecord-*.json.gz. "
                "Check mc4.source and mc4.languages."
            )
        shards += [Shard(path, reading) for path in found[language, False][: mc4.shards_per_language]]
        if mc4.validation:
            shards += [Shard(path, reading, "validation") for path in found.get((language, True), [])[:1]]
    return shards


def mc4_language(shard: Shard) -> str | None:
    match = _MC4_FILE.search(shard.location)
    return match[1] if match else None
