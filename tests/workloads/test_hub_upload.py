"""`export.push_to_hub`, with the hub's real client and a server on loopback."""

import sys

import pytest
from huggingface_hub import constants

from launcher.settings.export import ExportSettings
from launcher.workloads.export import older_transformers
from launcher.workloads.export.__main__ import export
from launcher.workloads.stage_run import WorkloadError
from tests.support import hub_server
from tests.support.driver import ROOT
from tests.support.finished_models import run_stage, write_adapter, write_model
from tests.support.hub_server import READER, WRITER, Repository

NAME = "team/my-model"


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with hub_server.serving() as hub:
        # The client reads these variables once, when it is imported.
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": WRITER}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub


def pushed(folder, source=None, **settings):
    source = source or write_model(folder / "model")
    return run_stage(export, ExportSettings, folder / "export", source, push_to_hub=NAME, **settings)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(("settings", "private"), [({}, True), ({"hub_private_repo": False}, False)])
def test_the_whole_export_arrives_in_a_repository_that_is_private_unless_asked(
    tmp_path, hub, settings, private
):
    output = pushed(tmp_path, formats=["huggingface", "gguf"], **settings)
    assert hub.repositories == {NAME: Repository(private, contents(output))}
    assert {"model.safetensors", "gguf/Modelfile"} <= contents(output).keys()
    assert f'from_pretrained("{NAME}")' in (output / "README.md").read_text()


@pytest.mark.parametrize(
    ("token", "is_private", "settings", "said"),
    [
        (WRITER, False, {}, "is public, so nothing was uploaded.*export.hub_private_repo=false"),
        (WRITER, True, {"hub_private_repo": False}, "is private, and opening it"),
        (READER, True, {}, "cannot write to team/my-model.*HF_TOKEN may write"),
        ("hf_wrong0123456789", True, {}, "cannot write to team/my-model.*401"),
        ("", True, {}, "needs a token"),
    ],
)
def test_a_repository_that_will_not_do_is_refused_before_the_model_is_read(
    tmp_path, hub, monkeypatch, token, is_private, settings, said
):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.repositories[NAME] = Repository(is_private)
    with pytest.raises(WorkloadError, match=said) as refusal:
        pushed(tmp_path, tmp_path / "no-such-model", **settings)
    assert "0123456789" not in str(refusal.value)
    assert (hub.repositories, hub.objects) == ({NAME: Repository(is_private)}, {})


def test_a_repository_that_is_opened_during_the_export_gets_nothing(tmp_path, hub, monkeypatch):
    save = older_transformers.save

    def open_and_save(*arguments):
        hub.repositories[NAME].private = False
        save(*arguments)

    monkeypatch.setattr(older_transformers, "save", open_and_save)
    with pytest.raises(WorkloadError, match="is public"):
        pushed(tmp_path)
    assert (hub.repositories[NAME].files, hub.objects) == ({}, {})


def test_earlier_weights_that_would_be_loaded_instead_are_removed_and_other_files_stay(tmp_path, hub):
    stale = ("adapter_config.json", "model.safetensors.index.json", "model-00001-of-00002.safetensors")
    files = dict.fromkeys((*stale, "LICENSE"), b"old")
    hub.repositories[NAME] = Repository(True, dict(files))
    pushed(tmp_path, formats="gguf")
    assert files.keys() <= hub.repositories[NAME].files.keys()
    pushed(tmp_path)
    assert files.keys() & hub.repositories[NAME].files.keys() == {"LICENSE"}


@pytest.mark.parametrize("said", ["the hub token", "the path"])
def test_a_card_with_the_token_or_the_runs_path_is_not_uploaded(tmp_path, hub, said):
    with pytest.raises(WorkloadError, match=f"README.md holds {said}"):
        pushed(tmp_path, card={"description": WRITER if "token" in said else f"See {tmp_path}/notes."})
    assert hub.repositories[NAME].files == {}


@pytest.mark.slow
def test_no_format_gives_away_a_path_of_this_machine(tmp_path, hub):
    adapter = write_adapter(tmp_path / "adapter", write_model(tmp_path / "base"))
    pushed(tmp_path, adapter, formats=["huggingface", "gguf", "onnx"])
    files = hub.repositories[NAME].files
    assert "onnx/model.onnx" in files
    places = [str(place).encode() for place in (tmp_path, ROOT, sys.prefix + "/lib", "site-packages")]
    assert [(name, place) for name, content in files.items() for place in places if place in content] == []


@pytest.mark.slow
def test_a_launch_needs_a_token_and_after_a_failed_upload_resume_uploads_again(launcher, hub):
    model = write_model(launcher.folder / "model")
    overrides = (
        "stages=[export]",
        f"export.model.hf_model_name_or_path={model}",
        f"export.push_to_hub={NAME}",
    )
    refused = launcher.online().cli(*overrides, expect=2, env={"HF_TOKEN": ""})
    assert "HF_TOKEN is not set" in refused.stderr
    assert not hub.repositories

    hub.refuses_commits = True
    run = launcher.launch(*overrides, expect=1)
    assert "Private storage is used up" in launcher.stages(run)["export"]["reason"]
    written = contents(run / "export/output")
    assert "model.safetensors" in written

    hub.refuses_commits = False
    launcher.cli("resume", run)
    assert hub.repositories == {NAME: Repository(True, written)}
    assert [name for name, content in contents(launcher.results).items() if WRITER.encode() in content] == []
