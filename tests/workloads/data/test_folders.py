import pytest

from launcher.settings.data_source import DataSource
from launcher.workloads.data.records import Records
from launcher.workloads.stage_run import WorkloadError
from tests.support.data_stages import jsonl

DOCUMENTS = ["LICENSE", "blood_test.txt", "dev_guide.txt", "dog_training.txt", "notes.rst"]


def folder_of(root, names):
    """Each file holds its own name."""
    for name in names:
        path = root / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jsonl([name]) if name.endswith(".jsonl") else name.encode())
    return root / "data"


def sides(location, **options):
    records = Records.open(DataSource(train_dir=str(location), val_share=0, **options))
    return [[record["text"] for record in side] for side in (records.train(), records.validation())]


def described(location, **options):
    from launcher.planning.data.file_list import describe_files

    return describe_files(DataSource(train_dir=str(location), **options))


def test_all_the_text_of_a_folder_is_trained_on_and_the_pdf_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCHER_STAGE_DIR", str(tmp_path))
    folder = folder_of(tmp_path, [*DOCUMENTS, "a.pdf", "README.md", ".git/HEAD"])
    assert sides(folder) == [DOCUMENTS, []]
    assert (
        tmp_path / "warnings.txt"
    ).read_text() == f"{folder}: left out (not a format that is read): a.pdf\n"
    assert described(folder) == [
        f"trained on: {', '.join(DOCUMENTS)}",
        "held out: 5% of those records",
        "left out (hidden): .git",
        "left out (describes the data): README.md",
        "left out (not a format that is read): a.pdf",
    ]


@pytest.mark.parametrize(
    ("train", "validation", "left_out"),
    [
        (
            ["data/train-00000-of-00002.jsonl"],
            ["data/validation-00000-of-00001.jsonl"],
            ["data/test-0.jsonl"],
        ),
        (["c4-train.00000-of-01024.jsonl"], ["c4-validation.00000-of-00008.jsonl"], []),
        (["train/blood_test.txt", "train/test.txt"], ["dev.txt"], ["extra.txt", "test/train.txt"]),
        (["all.jsonl"], [], ["test.jsonl", "LICENSE", "Makefile"]),
        (["Train.txt"], ["Valid.txt"], ["LICENSE.txt"]),
        (["blood_test_01.txt", "dog_training_01.txt", "train_times.txt"], [], []),
        (["test.jsonl"], [], ["_SUCCESS"]),
    ],
)
def test_splits_come_from_whole_names_and_numbered_shards(tmp_path, train, validation, left_out):
    folder = folder_of(tmp_path, [*train, *validation, *left_out])
    assert sides(folder) == [train, validation]
    named = [
        line.partition("): ")[2].split(", ") for line in described(folder) if line.startswith("left out")
    ]
    assert sorted(name for names in named for name in names) == sorted(left_out)


@pytest.mark.parametrize(
    "names",
    [
        ["squad_test.jsonl", "squad_train.jsonl"],
        ["dev-v1.1.jsonl", "train-v1.1.jsonl"],
        ["test_set.txt", "training_data.txt"],
        ["my_test.jsonl", "train.jsonl"],
        ["test_sft-00000-of-00001.jsonl", "train_sft-00000-of-00001.jsonl"],
        ["test_data/a.txt", "train_data/a.txt"],
    ],
)
def test_names_that_may_be_splits_are_refused_and_each_cure_works(tmp_path, names):
    folder = folder_of(tmp_path, names)
    with pytest.raises(WorkloadError, match=f"{names[0]}, beside {names[1]}, may be .* Name the files"):
        sides(folder)
    assert sides(folder / names[1], val_dir=str(folder / names[0])) == [names[1:], names[:1]]
    assert sides(f"{folder}/*") == [names, []]


def test_val_dir_never_takes_the_training_files_of_a_divided_folder(tmp_path):
    folder = folder_of(tmp_path, ["train.jsonl", "test.jsonl"])
    with pytest.raises(WorkloadError, match="no data file for validation"):
        sides(folder, val_dir=str(folder))


def test_a_link_back_to_the_folder_repeats_no_file(tmp_path):
    folder = folder_of(tmp_path, ["a.txt"])
    (folder / "loop").symlink_to(folder)
    assert sides(folder) == [["a.txt"], []]


def test_the_list_for_the_plan_is_short_and_stops_early_in_a_huge_folder(tmp_path):
    folder = folder_of(tmp_path, [f"{number:04}.txt" for number in range(1500)])
    assert described(folder)[0].endswith("0005.txt and 1,494 more")
    folder_of(tmp_path, [f"more/{number}.txt" for number in range(600)])
    assert described(folder) == [f"{folder} has over 2,000 files; the job names those that it leaves out"]


def test_a_run_that_began_with_other_splits_is_refused_until_the_files_lie_as_it_had_them(tmp_path):
    from launcher.workloads.data.stored_splits import require_same_files

    with pytest.raises(
        WorkloadError, match=r"LICENSE, blood_test\.txt, dev_guide\.txt, notes\.rst in another"
    ):
        require_same_files(str(folder_of(tmp_path / "a", DOCUMENTS)), "train")
    moved = ["train/dog_training.txt", "validation/dev_guide.txt", "test/blood_test.txt", "notes.rst"]
    require_same_files(str(folder_of(tmp_path / "b", moved)), "train")
    require_same_files(str(folder_of(tmp_path / "c", ["train.jsonl", "dev.jsonl", "README.md"])), "train")
