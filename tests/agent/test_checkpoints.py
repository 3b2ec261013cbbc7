import json
import shutil

import pytest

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
