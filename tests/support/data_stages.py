"""Runs the data workloads in this process, and makes small corpora for them."""

import gzip
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from launcher.settings.builtin_data import BUILTINS
from launcher.settings.data_source import DataSource
from launcher.settings.sharded import ShardedSettings
from launcher.workloads.data.records import Records, Shape
from launcher.workloads.data.tasks import run_on_node
from launcher.workloads.stage_run import StageRun
from tests.support.file_server import FileServer, serve

TEXTS = [record["text"] for record in BUILTINS["python_reference"]()]


def jsonl(texts: Iterable[str]) -> bytes:
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def write_texts(path: Path, texts: Iterable[str]) -> Path:
    content = jsonl(texts)
    if path.suffix == ".zst":
        import zstandard

        content = zstandard.compress(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def records_at(location: str, shape: Shape | None = None) -> Records:
    """Opens one location with the default settings, and holds nothing out."""
    return Records.open(DataSource(train_dir=location, val_share=0), shape=shape)


def run_stage(
    work: Callable[..., None],
    model: type[ShardedSettings],
    folder: Path,
    config: dict[str, Any],
    **env: object,
) -> Path:
    """Returns `output/`. One worker, unless the config says otherwise."""
    folder.mkdir(parents=True, exist_ok=True)
    saved = model.model_validate({"run": {"workers": 1}, **config}).model_dump(mode="json")
    with mock.patch.dict(os.environ, {name: str(value) for name, value in env.items()}):
        run_on_node(work, StageRun(model.model_validate(saved), folder))
    return folder / "output"


def run_on_two_nodes(launcher: Any, stage: str, config: dict[str, Any], workers: int = 1) -> Path:
    """As real processes, which the libraries need. Returns `output/`."""
    primary = {
        "stages": [stage],
        stage: {**config, "run": {"nodes": 2, "workers": workers}},
        "max_restarts": 0,
    }
    folder = launcher.write("two-nodes/config.yaml", json.dumps(primary)).parent
    return launcher.launch("--config-path", folder) / stage / "output"


def report(output: Path) -> dict[str, Any]:
    return json.loads((output / "report.json").read_text())


@contextmanager
def local_hub(root: Path) -> Iterator[FileServer]:
    """A server that stands where the hub would, for listings and transfers."""
    # Imported first, or the library would keep this endpoint for later tests.
    from huggingface_hub import constants

    with (
        serve(root) as server,
        mock.patch.dict(os.environ, HF_ENDPOINT=server.url, HF_TOKEN="hf_made_up"),
        mock.patch.multiple(
            constants,
            ENDPOINT=server.url,
            HUGGINGFACE_CO_URL_TEMPLATE=server.url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_DISABLE_TELEMETRY=True,
        ),
    ):
        yield server
