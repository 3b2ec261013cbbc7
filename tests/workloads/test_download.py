import io
import json
import os
import random
import subprocess
import sys
import tarfile
import threading
import zipfile
from functools import partial
from pathlib import Path

import pytest

from launcher.agent import contract
from launcher.settings.download import DownloadSettings
from launcher.workloads.data import transfer
from launcher.workloads.data.hub import HubFile
from launcher.workloads.download import download
from launcher.workloads.stage_run import WorkloadError
from tests.support.data_stages import jsonl, local_hub, records_at, report, run_stage
from tests.support.file_server import serve

run = partial(run_stage, download, DownloadSettings)
BLOB = random.Random(0).randbytes(200_000)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_RETRY_WAITS", (0, 0))
    with local_hub(tmp_path / "hub") as server:
        yield server


def names(output):
    return {str(path.relative_to(output)) for path in output.rglob("*") if path.is_file()} - {"report.json"}


def sides(output):
    records = records_at(str(output))
    return [[record["text"] for record in side] for side in (records.train(), records.validation())]


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_broken_transfer_goes_on_and_ends_whole(tmp_path, hub, honours_ranges):
    hub.honours_ranges, hub.cuts = honours_ranges, [50_000, 60_000]
    output = run(tmp_path / "stage", {"repository": {"source": hub.put("blob.bin", BLOB)}})
    assert names(output) == {"repository/blob.bin"}
    assert (output / "repository/blob.bin").read_bytes() == BLOB
    assert [sent.start for sent in hub.transfers] == ([0, 49_999, 109_998] if honours_ranges else [0, 0, 0])


@pytest.mark.parametrize("later", [BLOB, BLOB[::-1]], ids=["same file", "changed file"])
def test_the_next_attempt_goes_on_unless_the_file_has_changed(tmp_path, hub, later):
    config = {"repository": {"source": hub.put("blob.bin", BLOB)}}
    hub.cuts = [50_000, 0, 0, 0]
    with pytest.raises(WorkloadError, match="failed 3 times at byte 50000"):
        run(tmp_path / "stage", config)
    target = tmp_path / "stage/output/repository/blob.bin"
    assert not target.exists()
    hub.put("blob.bin", later)
    hub.cuts, hub.transfers = [], []
    run(tmp_path / "stage", config)
    run(tmp_path / "stage", config)
    assert target.read_bytes() == later
    assert [sent.start for sent in hub.transfers] == ([49_999] if later == BLOB else [49_999, 0])


def test_a_model_comes_with_one_form_of_its_weights_and_beside_a_data_set(tmp_path, hub):
    wanted = {"config.json", "tokenizer.json", "model.safetensors"}
    for name in {*wanted, "pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", "original/params.json"}:
        hub.put(f"owner/model/{name}", "{}")
    urls = [hub.put(f"{split}.jsonl", jsonl([split])) for split in ("train", "dev", "test")]
    output = run(tmp_path / "stage", {"model": {"source": "owner/model"}, "dataset": {"source": urls}})
    assert names(output) == {*wanted, "train/train.jsonl", "validation/dev.jsonl", "test/test.jsonl"}
    assert sides(output) == [["train"], ["dev"]]


def test_patterns_and_a_sample_size_choose_what_is_taken(tmp_path, hub):
    for name in ("en/train-0", "en/train-1", "en/train-2", "en/validation", "de/train-0"):
        hub.put(f"datasets/owner/data/{name}.jsonl", jsonl([name] * 2))
    dataset = {"source": "owner/data", "include": "en/", "exclude": "*-0.*"}
    assert names(run(tmp_path / "files", {"dataset": dataset})) == {
        "train/en/train-1.jsonl",
        "train/en/train-2.jsonl",
        "validation/en/validation.jsonl",
    }
    output = run(tmp_path / "sample", {"dataset": {**dataset, "sample_size": 3}})
    assert sides(output) == [["en/train-1", "en/train-1", "en/train-2"], ["en/validation"] * 2]
    assert report(output)["train records"] == 3


def archive(kind, files):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as zipped:
            for name, content in files.items():
                zipped.writestr(name, content)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
def test_an_archive_is_unpacked_into_its_splits(tmp_path, hub, kind):
    url = hub.put(f"wiki.{kind}", archive(kind, {"wiki/train.txt": b"a\nb\n", "wiki/valid.txt": b"c\n"}))
    output = run(tmp_path / "stage", {"dataset": {"source": url}})
    assert names(output) == {"train/train.txt", "validation/valid.txt"}
    assert sides(output) == [["a", "b"], ["c"]]


def test_a_word_in_a_name_is_no_split_and_what_is_left_out_is_named(tmp_path, hub):
    texts = {
        name: name.encode() for name in ("blood_test.txt", "dev_guide.txt", "dog_training.txt", "LICENSE")
    }
    url = hub.put("notes.zip", archive("zip", {**texts, "a.pdf": b"%PDF"}))
    output = run(tmp_path / "stage", {"dataset": {"source": url}}, LAUNCHER_STAGE_DIR=tmp_path)
    assert sides(output) == [sorted(texts), []]
    assert (tmp_path / "warnings.txt").read_text().endswith("(not a format that is read): a.pdf\n")


def test_an_archive_that_is_named_test_is_not_trained_on(tmp_path, hub):
    urls = [
        hub.put(f"{side}.zip", archive("zip", {"a.txt": side.encode()})) for side in ("train", "dev", "test")
    ]
    assert sides(run(tmp_path / "stage", {"dataset": {"source": urls}})) == [["train"], ["dev"]]


def test_names_that_may_be_splits_need_patterns_and_a_file_moves_with_them(tmp_path, hub):
    urls = [hub.put(f"squad_{side}.jsonl", jsonl([side])) for side in ("train", "test")]
    with pytest.raises(WorkloadError, match=r"squad_test\.jsonl, beside .*dataset\.split_files"):
        run(tmp_path / "stage", {"dataset": {"source": urls}})
    with pytest.raises(WorkloadError, match=r"split_files\.test matches no data file"):
        run(
            tmp_path / "stage",
            {"dataset": {"source": urls, "split_files": {"train": "*", "test": "*_tset.*"}}},
        )
    for patterns, expected in [
        ({}, [["test", "train"], []]),
        ({"validation": "*_test.*"}, [["train"], ["test"]]),
    ]:
        dataset = {"source": urls, "split_files": {"train": "*", **patterns}}
        assert sides(run(tmp_path / "stage", {"dataset": dataset})) == expected


def test_urls_that_may_be_splits_are_refused_at_launch(launcher):
    urls = "download.dataset.source=['http://localhost/a_train.csv','http://localhost/a_test.csv']"
    assert "dataset.split_files" in launcher.refused("stages=[download]", urls)
    patterns = "download.dataset.split_files={train:'*train*',test:'*test*'}"
    assert launcher.dry_run("stages=[download]", urls, patterns).is_dir()


def test_an_archive_cannot_write_outside_its_folder(tmp_path, hub):
    url = hub.put("bad.tgz", archive("tar", {"../../../escaped.txt": b"a"}))
    with pytest.raises(WorkloadError, match="cannot be unpacked"):
        run(tmp_path / "stage", {"repository": {"source": url}})
    assert not list(tmp_path.rglob("escaped.txt"))


def test_the_token_goes_to_the_hub_and_not_to_its_storage(tmp_path, hub):
    hub.put("owner/model/config.json", "{}")
    hub.put("owner/model/tokenizer.json", "{}")
    with serve(tmp_path / "storage") as storage:
        hub.redirects["owner/model/config.json"] = storage.put("blob", "{}")
        run(tmp_path / "stage", {"model": {"source": "owner/model"}})
        hub.redirects["data.jsonl"] = storage.put("data.jsonl", jsonl(["a"]))
        run(tmp_path / "by-url", {"dataset": {"source": f"{hub.url}/data.jsonl"}})
    assert [(sent.path, sent.authorization) for sent in hub.transfers] == [
        ("owner/model/tokenizer.json", "Bearer hf_made_up"),
        ("data.jsonl", "Bearer hf_made_up"),
    ]
    assert [sent.authorization for sent in storage.transfers] == [None, None]


def test_a_broken_transfer_from_the_hub_is_retried(tmp_path, hub):
    hub.put("owner/files/blob.bin", BLOB)
    hub.cuts = [None, 50_000]  # The first request only asks for the headers.
    output = run(tmp_path / "stage", {"repository": {"source": "owner/files"}})
    assert names(output) == {"repository/blob.bin"} and len(hub.transfers) == 2
    assert (output / "repository/blob.bin").read_bytes() == BLOB


def test_a_stop_request_does_not_wait_for_a_transfer_from_the_hub(tmp_path, hub, monkeypatch):
    hub.put("owner/files/blob.bin", BLOB)
    config, released = {"repository": {"source": "owner/files"}}, threading.Event()
    signals = {contract.STOP_FILE: tmp_path / "stop", contract.PAUSED_FILE: tmp_path / "paused"}

    def stall(self, folder):
        folder.mkdir()
        (folder / "unfinished").write_bytes(BLOB[:9])
        (tmp_path / "stop").touch()
        released.wait()

    with monkeypatch.context() as patch:
        patch.setattr(HubFile, "download", stall)
        output = run(tmp_path / "stage", config, **signals)
    released.set()
    assert (tmp_path / "paused").exists() and not (output / "repository/blob.bin").exists()
    assert names(run(tmp_path / "stage", config)) == {"repository/blob.bin"}


def test_a_damaged_file_is_never_published(tmp_path, hub):
    hub.put("owner/model/config.json", "{}")
    hub.alter = lambda content: content[::-1]
    with pytest.raises(WorkloadError, match="checksum"):
        run(tmp_path / "stage", {"model": {"source": "owner/model"}})
    assert not (tmp_path / "stage/output/config.json").exists()


@pytest.mark.parametrize(
    ("part", "files", "message"),
    [
        ("model", {"source": "owner/absent"}, "RepositoryNotFound.*hf_access_token"),
        ("model", {"source": "owner/model", "revision": "v9"}, "RevisionNotFound"),
        ("model", {"source": "owner/model", "include": "*.gguf"}, "Among its files: model.safetensors"),
        ("model", {"source": "owner/model"}, "no config.json"),
        ("dataset", {"source": "{url}/absent.jsonl?signature=hidden"}, "absent.jsonl answered 404"),
        ("dataset", {"source": "{url}/owner/model/model.safetensors"}, "no JSON, CSV"),
    ],
)
def test_a_wrong_source_is_explained(tmp_path, hub, part, files, message):
    hub.put("owner/model/model.safetensors", "")
    with pytest.raises(WorkloadError, match=message):
        run(tmp_path / "stage", {part: {**files, "source": files["source"].format(url=hub.url)}})


# The library reads its endpoint on import, and would also ask a second service for a summary.
WITH_LOCAL_DATASETS = """
import datasets.config, os, sys
datasets.config.USE_PARQUET_EXPORT = False
from launcher.workloads.download import main
for os.environ["LAUNCHER_STAGE_DIR"] in sys.argv[1:]:
    main()
"""


@pytest.mark.slow
def test_a_hub_data_set_is_taken_by_subset_and_split(tmp_path, hub):
    import pyarrow.parquet

    folder = hub.root / "datasets/owner/data"
    card = "---\nconfigs:\n"
    for subset in ("en", "de"):
        card += f"- config_name: {subset}\n  data_dir: {subset}\n"
        (folder / subset).mkdir(parents=True)
        for name in ("train-0", "train-1", "test-0"):
            table = pyarrow.table({"text": [f"{subset} {name}"] * 2})
            pyarrow.parquet.write_table(table, folder / subset / f"{name}.parquet")
    (folder / "README.md").write_text(card + "---\n")
    dataset = {"source": "owner/data", "subset": "de", "val_split": "test"}
    stages = {tmp_path / "whole": dataset, tmp_path / "sample": {**dataset, "sample_size": 1}}
    for stage, chosen in stages.items():
        stage.mkdir()
        (stage / "config.yaml").write_text(json.dumps({"run": {"workers": 1}, "dataset": chosen}))
    env = {**os.environ, "HF_HOME": str(tmp_path / "home"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    env["HF_HUB_DISABLE_TELEMETRY"] = "1"
    subprocess.run(
        [sys.executable, "-c", WITH_LOCAL_DATASETS, *stages],
        env=env,
        cwd=Path(__file__).parents[2],
        check=True,
    )
    assert sides(tmp_path / "whole/output") == [["de train-0"] * 2 + ["de train-1"] * 2, ["de test-0"] * 2]
    assert sides(tmp_path / "sample/output") == [["de train-0"], ["de test-0"]]


@pytest.mark.slow
def test_a_real_model_from_the_hub_works_offline(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    output = run(tmp_path / "stage", {"run": {}, "model": {"source": "HuggingFaceTB/SmolLM2-135M"}})
    tokenizer = AutoTokenizer.from_pretrained(output, local_files_only=True)
    model = AutoModelForCausalLM.from_pretrained(output, local_files_only=True)
    logits = model(**tokenizer("one, two, three, four,", return_tensors="pt")).logits
    assert tokenizer.decode(logits[0, -1].argmax()) == " five"
