import json
import shutil

import pytest

from launcher import api
from launcher.agent import checkpoints


def write(root, name, step=0):
    folder = root / f"checkpoint-{name}"
    (folder / "weights").mkdir(parents=True)
    (folder / "weights/part").write_bytes(b"weights")
    checkpoints.seal(folder, step)
    return folder


def test_the_newest_is_found_by_number_among_whole_ones(tmp_path):
    for name in (99, 989, "final"):
        write(tmp_path, name)
    (write(tmp_path, 1000) / checkpoints.MANIFEST).unlink()
    warnings = []

    assert checkpoints.newest(tmp_path, warnings.append).name == "checkpoint-989"
    assert [folder.name for folder in checkpoints.complete(tmp_path)] == ["checkpoint-99", "checkpoint-989"]
    assert warnings == []
    assert checkpoints.newest(tmp_path / "absent") is None


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (lambda folder: (folder / "weights/part").write_bytes(b"weightz"), "fails its checksum"),
        (lambda folder: (folder / "weights/part").write_bytes(b"we"), "has 2 bytes, not 7"),
        (lambda folder: shutil.rmtree(folder / "weights"), "is missing"),
        (lambda folder: (folder / "manifest.json").write_text('{"files": '), "no readable manifest.json"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "no readable manifest.json"),
    ],
)
def test_a_damaged_newest_one_falls_back_with_a_warning(tmp_path, harm, reason):
    good = write(tmp_path, 1)
    harm(write(tmp_path, 2))
    warnings = []

    assert checkpoints.newest(tmp_path, warnings.append) == good
    assert len(warnings) == 1
    assert reason in warnings[0]


def test_a_manifest_cannot_name_files_outside_its_folder(tmp_path):
    folder = write(tmp_path, 1)
    entry = json.loads((folder / "manifest.json").read_text())["files"]["weights/part"]
    (folder / "manifest.json").write_text(json.dumps({"files": {"../checkpoint-1/weights/part": entry}}))

    assert checkpoints.complete(tmp_path) == []


def test_pruning_counts_only_sealed_ones_and_spares_what_is_newer(tmp_path):
    for name in (8, 9, 10, 11, 12, "best"):
        write(tmp_path, name)
    (tmp_path / "checkpoint-10" / checkpoints.MANIFEST).unlink()

    checkpoints.prune(tmp_path, safe_step=11, keep=2)

    assert {path.name.partition("-")[2] for path in tmp_path.iterdir()} == {"9", "11", "12", "best"}


def test_pruning_spares_what_each_kept_one_needs(tmp_path):
    for name in range(1, 7):
        write(tmp_path, name)
    needed = {"checkpoint-6": 3, "checkpoint-5": 2, "checkpoint-4": 1}

    checkpoints.prune(tmp_path, safe_step=6, keep=2, needs=lambda folder: needed.get(folder.name))

    assert [checkpoints.step_of(folder) for folder in checkpoints.complete(tmp_path)] == [2, 3, 5, 6]


def loop(folder):
    """A link to itself cannot be read even by root."""
    (folder / "weights").rename(folder / "aside")
    (folder / "weights").symlink_to("weights")


def unreadable_manifest(folder):
    (folder / "manifest.json").rename(folder / "aside")
    (folder / "manifest.json").symlink_to("manifest.json")


@pytest.mark.parametrize("harm", [loop, unreadable_manifest])
def test_an_unreadable_newest_one_is_neither_passed_over_nor_pruned(tmp_path, harm):
    write(tmp_path, 1)
    harm(write(tmp_path, 2))
    with pytest.raises(Exception, match=r"cannot read the checkpoint at .*checkpoint-2"):
        checkpoints.newest(tmp_path)
    checkpoints.prune(tmp_path, safe_step=3, keep=2)
    assert (tmp_path / "checkpoint-2/aside").exists()


def test_sealed_ones_that_all_lack_files_are_not_taken_for_none(tmp_path):
    for name in (1, 2):
        shutil.rmtree(write(tmp_path, name) / "weights")
    with pytest.raises(
        Exception, match=r"no checkpoint in .* is whole \(checkpoint-2: weights/part is missing"
    ):
        checkpoints.newest(tmp_path)


def test_a_link_to_a_disk_that_is_away_is_not_taken_for_an_empty_folder(tmp_path):
    (tmp_path / "checkpoints").symlink_to(tmp_path / "unmounted")
    with pytest.raises(Exception, match="cannot read the checkpoint"):
        checkpoints.newest(tmp_path / "checkpoints")


def test_a_script_is_not_started_afresh_while_its_checkpoints_are_away(launcher):
    run = api.find(launcher.dry_run(*launcher.script("import os; print(os.environ['LAUNCHER_RESUME_FROM'])")))
    folder = write(run.folder / "training/checkpoints", 7)
    loop(folder)
    [stage] = api.wait(api.submit(run)).stages
    assert (stage.state, stage.attempts, stage.cause) == ("failed", 0, "unreadable_checkpoint")

    (folder / "weights").unlink()
    (folder / "aside").rename(folder / "weights")
    assert api.wait(api.resume(run)).state == "succeeded"
    assert f"\n{folder}\n" in (run.folder / "training/logs/node-0.log").read_text()
