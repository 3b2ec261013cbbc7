"""The forms that pairs and prompts come in."""

import json
from functools import partial

import pytest

from launcher.workloads.data.account import Account, Entry
from launcher.workloads.data.tokenizer import train_tokenizer
from launcher.workloads.stage_run import WorkloadError
from tests.support.data_stages import records_at

pytestmark = pytest.mark.slow

ASK, YES, NO = (
    {"role": r, "content": c} for r, c in (("user", "Well?"), ("assistant", "yes"), ("assistant", "no"))
)
CHAT = ("user:\nWell?\nassistant:\n", "yes</s>", "no</s>")
TEXT = ("Well?", " yes</s>", " no</s>")


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    from launcher.workloads.data.shapes import as_pair
    from launcher.workloads.models import load_tokenizer
    from launcher.workloads.tokens.feedback import tokenized_pairs
    from launcher.workloads.tokens.prompting import Prompting

    tokenizer = load_tokenizer(
        train_tokenizer(["Well? yes no"] * 9, 300, tmp_path_factory.mktemp("tokenizer"))
    )

    def split(record, as_chat=False, width=99):
        entry, account = Entry(as_pair(record, as_chat=as_chat), "train", "a.jsonl", 1), Account()
        pairs = tokenized_pairs([entry], Prompting.of(tokenizer), width, account)
        texts = [tuple(tokenizer.decode(ids) for ids in pair.values()) for _, pair in pairs]
        return texts, {reason.fate: reason.count for reason in account.reasons.values()}

    return split


@pytest.mark.parametrize(
    ("record", "as_chat", "parts"),
    [
        ({"prompt": "Well?", "chosen": " yes", "rejected": " no"}, False, TEXT),
        (
            {"input": {"messages": [ASK]}, "preferred_output": [YES], "non_preferred_output": [NO]},
            False,
            CHAT,
        ),
        ({"chosen": "Well? yes", "rejected": "Well? no"}, False, TEXT),
        ({"prompt": "Well?", "chosen": "yes", "rejected": "no"}, True, CHAT),
        ({"prompt": [ASK], "chosen": [YES], "rejected": [NO]}, False, CHAT),
        ({"chosen": [ASK, YES], "rejected": [ASK, NO]}, False, CHAT),
        ({"prompt": "Well?", "chosen": [ASK, YES], "rejected": [ASK, NO]}, False, CHAT),
    ],
)
def test_each_form_of_a_pair_parts_into_prompt_and_answers(split, record, as_chat, parts):
    assert split(record, as_chat) == ([parts], {})


def test_pairs_that_are_cut_or_say_nothing_are_counted(split):
    pair = {"prompt": "Well?", "chosen": " yes", "rejected": " no"}
    assert split(pair, width=3) == ([("Well?", " yes", " no")], {"cut": 1})
    assert split(pair, width=2) == ([], {"dropped": 1})


def test_prompts_read_the_same_from_csv_jsonl_and_parquet(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as parquet

    from launcher.workloads.data.shapes import as_prompt

    rows = [{"prompt": 'Say "a, b"'}, {"prompt": "007"}]
    (tmp_path / "p.csv").write_bytes('\ufeffPrompt\r\n"Say ""a, b"""\r\n\r\n007\r\n'.encode())
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "p.parquet")
    shape = partial(as_prompt, as_chat=False)
    assert [list(records_at(str(file), shape=shape)) for file in tmp_path.iterdir()] == [rows] * 3
    assert shape({"messages": [ASK, YES]}) == {"prompt": [ASK]}
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}\n{"prompt": " "}\n')
    with pytest.raises(WorkloadError, match="line 2: the prompt is empty"):
        list(records_at(str(tmp_path / "p.jsonl"), shape=shape))
