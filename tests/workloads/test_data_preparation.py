import json
import shutil
from collections import Counter
from functools import partial

import pytest
from tokenizers import Tokenizer

from launcher.settings.data_preparation import DataPreparationSettings, MC4Settings, PileSettings
from launcher.workloads.data.prepared import PreparedDataset
from launcher.workloads.data_preparation import prepare
from launcher.workloads.stage_run import WorkloadError
from tests.support.data_stages import TEXTS, local_hub, report, run_on_two_nodes, run_stage, write_texts

run = partial(run_stage, prepare, DataPreparationSettings)
SMALL = {"tokenizer": {"vocab_size": 300, "sample_characters": 5000}, "sequence_length": 16}


@pytest.fixture
def config(tmp_path):
    for number, suffix in enumerate(["", ".gz", ".zst"]):
        write_texts(tmp_path / f"corpus/{number}.jsonl{suffix}", TEXTS[number:18:3])
    return {**SMALL, "data": {"train_dir": str(tmp_path / "corpus"), "val_share": 0.2}}


def documents(output, split):
    dataset = PreparedDataset.load(output)
    tokenizer = Tokenizer.from_file(str(dataset.tokenizer_dir / "tokenizer.json"))
    found, current = [], []
    for token in (
        token for row in dataset.split(split, dataset.split(split).tokens) for token in row["input_ids"]
    ):
        if token == dataset.description["eos_token_id"]:
            found.append(tokenizer.decode(current))
            current = []
        else:
            current.append(token)
    return found


def contents(output):
    return {path.relative_to(output): path.read_bytes() for path in output.rglob("*") if path.is_file()}


def test_every_document_comes_back_from_exactly_one_side(tmp_path, config):
    awkward = ["ends with </s> in the middle", "日本語 🙂\r\n", " "]
    write_texts(tmp_path / "corpus/3.jsonl", awkward)
    output = run(tmp_path / "stage", config, LAUNCHER_HEARTBEAT_FILE=tmp_path / "beat")
    train, validation = documents(output, "train"), documents(output, "validation")
    assert sorted(train + validation) == sorted(TEXTS[:18] + awkward[:2])
    counts = report(output)
    assert (counts["train_documents"], counts["empty_documents"]) == (len(train), 1)
    assert validation and (tmp_path / "beat").exists()


def test_sequences_are_the_token_stream_cut_evenly(tmp_path, config):
    dataset = PreparedDataset.load(run(tmp_path / "stage", config))
    sequences = dataset.split("train")
    stream = dataset.split("train", sequences.tokens)[0]["input_ids"]
    assert [row["input_ids"] for row in sequences] == [
        stream[i : i + 16] for i in range(0, len(stream) - 15, 16)
    ]
    assert max(stream) < dataset.vocab_size == 300


def test_a_rerun_does_only_what_is_broken_changed_or_missing(tmp_path, config, capsys):
    config["data"]["val_dir"] = str(write_texts(tmp_path / "val.jsonl", TEXTS[20:22]))
    last = write_texts(tmp_path / "corpus/3.jsonl", TEXTS[22:26])
    last.write_bytes(last.read_bytes() + b"oops\n")
    with pytest.raises(WorkloadError, match=r"3\.jsonl, line 5"):
        run(tmp_path / "stage", config)
    output = tmp_path / "stage/output"
    assert not (output / "dataset.json").exists() and not list(output.glob("*/*00003*"))
    (output / "train/00001-1.bin").unlink()
    capsys.readouterr()
    write_texts(last, TEXTS[22:26])
    run(tmp_path / "stage", config)
    finished = [
        line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("finished")
    ]
    assert finished == ["00001-1", "00003-3", "00004-val"]
    assert contents(output) == contents(run(tmp_path / "fresh", config))


def test_a_training_file_is_refused_as_validation_data(tmp_path, config):
    config["data"]["val_dir"] = str(write_texts(tmp_path / "corpus/3.jsonl", TEXTS[22:26]))
    with pytest.raises(WorkloadError, match=r"3\.jsonl is both training and validation data"):
        run(tmp_path / "stage", config)


def test_a_stop_request_pauses_and_publishes_nothing(tmp_path, config):
    (tmp_path / "stop").touch()
    signals = {"LAUNCHER_STOP_FILE": tmp_path / "stop", "LAUNCHER_PAUSED_FILE": tmp_path / "paused"}
    output = run(tmp_path / "stage", config, **signals)
    assert (tmp_path / "paused").exists() and not (output / "dataset.json").exists()


def test_nodes_and_workers_give_the_bytes_of_one_process(launcher, tmp_path, config):
    shared = run_on_two_nodes(launcher, "data_preparation", config, workers=2)
    assert contents(shared) == contents(run(tmp_path / "one", config))


def test_training_a_tokenizer_on_nodes_with_no_shared_disk_fails_at_once(tmp_path, config):
    with pytest.raises(WorkloadError, match=r"share a disk.*run\.nodes=1"):
        run(tmp_path / "stage", config, NNODES=2, NODE_RANK=1, LAUNCHER_SHARED_STORAGE=0)


def test_too_little_text_is_an_error_with_the_numbers(tmp_path):
    data = {"train_dir": str(write_texts(tmp_path / "a.jsonl", ["a"]))}
    with pytest.raises(WorkloadError, match="2 tokens, too few for one sequence of 16"):
        run(tmp_path / "stage", {**SMALL, "data": data})


def test_chosen_pile_shards_stream_through_broken_transfers(tmp_path):
    pile = tmp_path / "hub/datasets/monology/pile-uncopyrighted"
    for number, name in enumerate(["train/00", "train/01", "train/02", "val"]):
        write_texts(pile / f"{name}.jsonl.zst", TEXTS[3 * number : 3 * number + 3])
    with local_hub(tmp_path / "hub") as hub:
        hub.cuts = [500, 300]
        output = run_stage(prepare, PileSettings, tmp_path / "stage", {**SMALL, "pile": {"shards": "0,2"}})
    assert documents(output, "train") == TEXTS[0:3] + TEXTS[6:9]
    assert documents(output, "validation") == TEXTS[9:12]
    assert not hub.cuts and not any("01" in transfer.path for transfer in hub.transfers)


@pytest.mark.parametrize("chosen", [{"sampling_exponent": 0.3}, {"weights": {"de": 1, "sw": 3}}], ids=str)
def test_mc4_languages_are_trained_on_in_their_sampling_weights(tmp_path, chosen):
    folder = tmp_path / "hub/datasets/allenai/c4/multilingual"
    for name, text, count in [("de", "d", 90), ("sw", "s", 10), ("fr", "f", 5), ("de-validation", "v", 5)]:
        for shard in range(2):
            write_texts(folder / f"c4-{name}.tfrecord-0000{shard}-of-00002.json.gz", [text * 31] * count)
    config = {
        "tokenizer": {"vocab_size": 260},
        "sequence_length": 32,
        "mc4": {"languages": ["de", "sw"], **chosen},
    }
    with local_hub(tmp_path / "hub"):
        output = run_stage(prepare, MC4Settings, tmp_path / "stage", config)
    tokenizer = Tokenizer.from_file(str(output / "tokenizer/tokenizer.json"))
    seen = Counter(
        tokenizer.decode(row["input_ids"])[0] for row in PreparedDataset.load(output).split("train")
    )
    expected = 270 if "weights" in chosen else round(90 * (10 / 90) ** 0.3)
    assert seen == {"d": 90, "s": expected}
    assert report(output)["weights"]["sw"] == pytest.approx(expected / (90 + expected), abs=0.01)
    assert documents(output, "validation") == ["v" * 31] * 5


@pytest.mark.slow
def test_outputs_of_nodes_with_no_shared_disk_merge_into_the_whole(tmp_path, config):
    model = run(tmp_path / "first", config) / "tokenizer"
    config["tokenizer"] = {}
    env = {"NNODES": 2, "LAUNCHER_SHARED_STORAGE": 0, "LAUNCHER_INPUT_MODEL": model}
    outputs = [run(tmp_path / f"node{rank}", config, NODE_RANK=rank, **env) for rank in range(2)]
    assert not contents(outputs[0]).keys() & contents(outputs[1]).keys()
    with pytest.raises(WorkloadError, match="is missing"):
        PreparedDataset.load(outputs[0]).split("train")
    shutil.copytree(outputs[1], outputs[0], dirs_exist_ok=True)
    assert documents(outputs[0], "train") == documents(model.parent, "train")


@pytest.mark.slow
def test_a_new_tokenizer_loads_in_transformers(tmp_path, config):
    from transformers import AutoTokenizer

    config["tokenizer"] = {"vocab_size": 300, "sentinels": 10}
    tokenizer = AutoTokenizer.from_pretrained(run(tmp_path / "stage", config) / "tokenizer")
    assert (len(tokenizer), tokenizer.convert_tokens_to_ids("<extra_id_0>")) == (300, 299)
    assert (
        tokenizer.eos_token_id
        == json.loads((tmp_path / "stage/output/dataset.json").read_text())["eos_token_id"]
    )
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "user:\nHi\nassistant:\nHo</s>"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("openai-community/gpt2", ["hello", "Ġworld", "<|endoftext|>"]),
        ("google-t5/t5-small", ["▁hello", "▁world", "</s>"]),
        ("google-bert/bert-base-uncased", ["[CLS]", "hello", "world", "[SEP]"]),
    ],
)
def test_each_familys_tokenizer_ends_a_document_once(tmp_path, name, expected):
    data = {"train_dir": str(write_texts(tmp_path / "a.jsonl", ["hello world"]))}
    config = {"data": data, "tokenizer": {"name_or_path": name}, "sequence_length": len(expected)}
    dataset = PreparedDataset.load(run(tmp_path / "stage", config))
    tokenizer = Tokenizer.from_file(str(dataset.tokenizer_dir / "tokenizer.json"))
    assert dataset.split("train").tokens == len(expected)
    assert list(map(tokenizer.id_to_token, dataset.split("train")[0]["input_ids"])) == expected


@pytest.mark.slow
def test_a_model_with_no_tokenizer_is_an_error(tmp_path, config):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(WorkloadError, match=r"tokenizer\.name_or_path"):
        run(tmp_path / "stage", {**config, "tokenizer": {"name_or_path": str(tmp_path / "model")}})
