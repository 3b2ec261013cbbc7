from functools import partial

import pytest

from launcher.stages.quality_filtering import QualityFilteringSettings
from launcher.workloads.data.records import Records
from launcher.workloads.quality_filtering import filter_corpus
from launcher.workloads.stage_run import WorkloadError
from tests.support.data_stages import TEXTS, report, run_on_two_nodes, run_stage, write_texts

pytestmark = pytest.mark.slow

run = partial(run_stage, filter_corpus, QualityFilteringSettings)
NO_FILTERS = {"gopher_repetition": {"enabled": False}, "gopher_quality": {"enabled": False}}
NO_DEDUPLICATION = {"exact": False, "minhash": False}
PROSE = (
    "The harbour had been quiet since morning, and the ferries waited with their engines off. "
    "A few gulls walked along the pier looking for whatever the fishermen had dropped. "
    "Nobody in town could remember a winter that began so early or with so little warning. "
    "By evening snow covered every roof between the church and the lighthouse. "
    "Children dragged their sledges out of cellars while parents argued about firewood. "
    "Only the baker seemed pleased because cold weather always doubled his trade."
)


def sides(output):
    records = Records.at(str(output))
    return [[record["text"] for record in side] for side in (records.train(), records.validation())]


def test_the_report_counts_and_shows_each_reason(tmp_path):
    texts = [PROSE, "Too short.", "buy now\n" * 40, " ", PROSE, PROSE.replace("trade", "custom")]
    output = run(tmp_path / "stage", {"data": {"train_dir": str(write_texts(tmp_path / "a.jsonl", texts))}})
    found = report(output)
    assert sides(output) == [[PROSE], []]
    assert (found["read"], found["kept"]) == (6, 1)
    assert {reason: example["text"][:7] for reason, (example,) in found["examples"].items()} == {
        "gopher_repetition/top_2_gram": "Too sho",
        "gopher_repetition/dup_line_frac": "buy now",
        "empty": " ",
        "duplicate/exact": "The har",
        "duplicate/minhash": "The har",
    }
    assert found["dropped"] == dict.fromkeys(found["examples"], 1)


def test_the_web_rules_edit_lines_and_other_columns_stay(tmp_path):
    (tmp_path / "a.csv").write_text(
        f'id,body\n7,"Please enable javascript now.\n{PROSE}"\n8,"{PROSE} {{x}}."\n'
    )
    config = {
        "data": {"train_dir": str(tmp_path / "a.csv"), "columns": {"text": "body"}},
        "filters": {"c4_quality": {"enabled": True}, "fineweb_quality": {"enabled": True}},
    }
    output = run(tmp_path / "stage", config)
    assert list(Records.at(str(output))) == [{"id": "7", "text": PROSE}]
    assert report(output)["dropped"] == {"c4_quality/curly_bracket": 1}


def test_duplicates_are_found_across_nodes_and_leave_the_training_side(launcher, tmp_path):
    write_texts(tmp_path / "data/train-0.jsonl", [*TEXTS[:3], PROSE + " Amen."])
    write_texts(tmp_path / "data/train-1.jsonl", [*TEXTS[2:5], "a", "b"])
    write_texts(tmp_path / "data/valid.jsonl", [PROSE])
    config = {"data": {"train_dir": str(tmp_path / "data")}, "filters": NO_FILTERS}
    assert sides(run_on_two_nodes(launcher, "quality_filtering", config)) == [[*TEXTS[:5], "a", "b"], [PROSE]]


def test_a_rerun_follows_changed_input_and_keeps_the_rest(tmp_path, capsys):
    for name, texts in {"a": TEXTS[:2], "b": TEXTS[1:3], "c": TEXTS[3:4]}.items():
        write_texts(tmp_path / f"data/{name}.jsonl", texts)
    config = {"data": {"train_dir": str(tmp_path / "data")}, "filters": NO_FILTERS}
    run(tmp_path / "stage", config)
    write_texts(tmp_path / "data/a.jsonl", TEXTS[:1])
    (tmp_path / "data/c.jsonl").unlink()
    capsys.readouterr()
    assert sides(run(tmp_path / "stage", config)) == [TEXTS[:3], []]
    assert "filter-00001-b" not in capsys.readouterr().out


def test_nodes_with_no_shared_disk_filter_but_cannot_deduplicate(tmp_path):
    for number in range(2):
        write_texts(tmp_path / f"data/{number}.jsonl", [f"{PROSE} {number}", "Too short."])
    config = {"data": {"train_dir": str(tmp_path / "data")}}
    env = {"NNODES": 2, "NODE_RANK": 1, "LAUNCHER_SHARED_STORAGE": 0}
    with pytest.raises(WorkloadError, match="share a disk"):
        run(tmp_path / "stage", config, **env)
    output = run(tmp_path / "stage", {**config, "deduplication": NO_DEDUPLICATION}, **env)
    assert sides(output) == [[f"{PROSE} 1"], []]
    assert (output / "report-node1.json").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [({}, "no training document is left"), ({"language": "english"}, "language 'english'")],
)
def test_a_run_that_can_give_nothing_says_why(tmp_path, config, message):
    data = {"train_dir": str(write_texts(tmp_path / "a.jsonl", ["Too short."]))}
    with pytest.raises(WorkloadError, match=message):
        run(tmp_path / "stage", {"data": data, **config})
