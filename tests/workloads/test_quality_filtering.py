import json
import random
import re
from functools import partial

import pytest

from launcher.settings.quality_filtering import QualityFilteringSettings
from launcher.workloads.quality_filtering import filter_corpus
from launcher.workloads.stage_run import WorkloadError
from tests.support.data_stages import TEXTS, records_at, report, run_on_two_nodes, run_stage, write_texts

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

GERMAN = (
    "Der Hafen lag seit dem Morgen still, und die Fähren warteten mit abgestellten Motoren. "
    "Einige Möwen liefen über den Steg und suchten, was die Fischer fallen gelassen hatten. "
    "Niemand im Ort erinnerte sich an einen Winter, der so früh begonnen hätte. "
    "Am Abend bedeckte Schnee jedes Dach zwischen Kirche und Leuchtturm. "
    "Kinder zogen ihre Schlitten aus den Kellern, während die Eltern über Brennholz stritten."
)
HINDI = (
    "सुबह से बंदरगाह शांत था और नावें अपने इंजन बंद करके किनारे पर खड़ी थीं। "
    "कुछ पक्षी घाट पर घूमते हुए मछुआरों की गिराई हुई मछलियाँ खोज रहे थे। "
    "शहर में किसी को इतनी जल्दी शुरू होने वाली सर्दी याद नहीं थी। "
    "शाम तक मंदिर और बाज़ार के बीच हर छत बर्फ़ से ढक गई। "
    "बच्चे अपने खिलौने बाहर निकाल लाए जबकि माता पिता लकड़ी के बारे में बहस करते रहे।"
)
CHINESE = (
    "港口从早上起就很安静。渡船都关着发动机等在岸边。几只海鸥沿着码头走来走去寻找渔民掉下的东西。"
    "镇上没有人记得哪个冬天来得这么早。"
)


def deduplicated(folder, texts, **config):
    data = {"train_dir": str(write_texts(folder / "a.jsonl", texts))}
    return sides(run(folder / "stage", {"data": data, "filters": NO_FILTERS, **config}))[0]


def sides(output):
    records = records_at(str(output))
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


def test_lines_that_differ_in_their_numbers_are_all_kept_and_near_copies_are_not(tmp_path):
    pairs = [divmod(number, 1000) for number in random.Random(0).sample(range(100_000, 1_000_000), 200)]
    sums = [f"What is {a} times {b}? It is {a * b}." for a, b in pairs]
    signs = [f"we know that x {sign} 2 holds" for sign in "<>=+-*"]
    originals = [*sums, *signs, f"3 May 2024. {PROSE}"]
    copies = [f"7 May 2025. {PROSE}", PROSE.upper().replace(".", "!"), PROSE.replace("gulls", "crows")]
    assert deduplicated(tmp_path, [*originals, *copies]) == originals


def test_documents_that_share_half_of_their_phrases_are_all_kept(tmp_path):
    words = random.Random(0)
    texts = [
        " ".join([PROSE, *("".join(words.choices("abcdefgh", k=8)) for _ in range(40))]) for _ in range(200)
    ]
    assert deduplicated(tmp_path, texts) == texts


def test_near_copies_are_found_in_a_script_without_spaces(tmp_path):
    originals = [CHINESE, CHINESE[::-1]]
    assert (
        deduplicated(tmp_path, [*originals, CHINESE.replace("这么早", "这么快")], language="zh") == originals
    )


@pytest.mark.parametrize(("language", "prose"), [("de", GERMAN), ("hi", HINDI)], ids=["de", "hi"])
def test_another_language_is_judged_by_its_own_words(tmp_path, language, prose):
    gibberish = " ".join(f"qx{a}{b}z" for a in "bcdfghkl" for b in "bcdfghkl")
    data = {"train_dir": str(write_texts(tmp_path / "a.jsonl", [prose, gibberish]))}
    output = run(tmp_path / "stage", {"data": data, "language": language})
    assert sides(output) == [[prose], []]
    assert report(output)["dropped"] == {"gopher_quality/gopher_enough_stop_words": 1}


@pytest.mark.parametrize(
    ("language", "message"),
    [("zh", "no rules"), ("ja", "no rules"), ("cmn_Hani", "stop_words.*none are known")],
)
def test_a_language_without_rules_is_refused_at_launch_but_can_be_deduplicated(launcher, language, message):
    data = write_texts(launcher.folder / "a.jsonl", [CHINESE])
    common = "stages=[quality_filtering]", f"quality_filtering.data.train_dir={data}"
    common += (f"quality_filtering.language={language}",)
    assert re.search(message, launcher.refused(*common, "quality_filtering=generic/gopher"))
    assert launcher.dry_run(*common, "quality_filtering=generic/deduplicate").is_dir()


def test_keeping_under_a_tenth_fails_until_it_is_accepted_and_loses_no_work(tmp_path, capsys):
    config = {"data": {"train_dir": str(write_texts(tmp_path / "a.jsonl", [PROSE, *["Too short."] * 10]))}}
    with pytest.raises(WorkloadError, match=r"only 1 of 11 .*min_kept_share=0\.0909\."):
        run(tmp_path / "stage", config)
    capsys.readouterr()
    assert sides(run(tmp_path / "stage", {**config, "min_kept_share": 0.0909})) == [[PROSE], []]
    assert "finished filter" not in capsys.readouterr().out


def test_every_record_has_a_fate_and_many_broken_lines_are_refused(tmp_path):
    train = write_texts(tmp_path / "data/train.jsonl", [TEXTS[0], " ", TEXTS[1], PROSE, TEXTS[0]])
    train.write_text(train.read_text() + "not JSON\n")
    write_texts(tmp_path / "data/validation.jsonl", [PROSE])
    data = {"train_dir": str(tmp_path / "data"), "skip_broken_lines": True}
    with pytest.raises(WorkloadError, match=r"1 of 7 records .*data\.max_lost_share"):
        run(tmp_path / "stage", {"data": data, "filters": NO_FILTERS})
    run(tmp_path / "stage", {"data": {**data, "max_lost_share": 0.2}, "filters": NO_FILTERS})
    account = json.loads((tmp_path / "stage/data.json").read_text())
    assert [account[name] for name in ("records", "trained", "held_out", "dropped", "cut")] == [7, 2, 1, 4, 0]
    assert {r["reason"]: (r["count"], r["file"], r["line"]) for r in account["reasons"]} == {
        "empty": (1, str(train), 2),
        "duplicate/exact": (2, str(train), 4),
        "broken": (1, str(train), 6),
    }


def test_the_web_rules_edit_lines_and_other_columns_stay(tmp_path):
    (tmp_path / "a.csv").write_text(
        f'id,body\n7,"Please enable javascript now.\n{PROSE}"\n8,"{PROSE} {{x}}."\n'
    )
    config = {
        "data": {"train_dir": str(tmp_path / "a.csv"), "columns": {"text": "body"}},
        "filters": {"c4_quality": {"enabled": True}, "fineweb_quality": {"enabled": True}},
    }
    output = run(tmp_path / "stage", config)
    assert list(records_at(str(output))) == [{"id": "7", "text": PROSE}]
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
