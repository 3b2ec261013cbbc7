import pytest

from launcher.settings.data_source import DataSource
from launcher.workloads.data.account import Account, Entry, LossLimit
from launcher.workloads.data.records import Records
from launcher.workloads.stage_run import WorkloadError

FALLBACK = {"path": "builtin:python_reference", "max_lost_share": 0.3}


def with_lengths(lengths, width=10):
    account = Account()
    for line, length in enumerate(lengths, 1):
        account.read(entry := Entry({"text": "a"}, "train", "a.jsonl", line))
        if length > width:
            account.cut(entry, length)
        else:
            account.keep(entry)
    return account


@pytest.mark.parametrize(
    ("keys", "share"),
    [
        ({"fallback": FALLBACK}, 0.3),
        ({"fallback": FALLBACK, "train_dir": "builtin:python_reference_chat"}, 0.05),
        ({"fallback": FALLBACK, "max_lost_share": 0.05}, 0.05),
        ({"fallback": FALLBACK, "max_lost_share": 0}, 0),
    ],
)
def test_a_fallbacks_allowance_goes_with_its_data_and_yields_to_the_users(keys, share):
    assert Records.open(DataSource.model_validate(keys)).max_lost_share == share


def test_the_share_itself_may_be_lost_and_a_refusal_names_widths_within_the_model():
    limit = LossLimit(0.05, "share", "width")
    assert with_lengths([1] * 95 + [99] * 5).refusal(limit) is None

    account = with_lengths([1] * 90 + [20] * 7 + [99] * 3)

    assert "width=99 would fit every record, and 20 would fit enough" in account.refusal(limit)
    assert "64 tokens. width=20 would fit enough" in account.refusal(LossLimit(0.05, "share", "width", 64))
    assert "16 tokens. Shorten the records" in account.refusal(LossLimit(0.05, "share", "width", 16))


def test_a_record_with_no_fate_fails_the_stage(tmp_path):
    account = with_lengths([1, 2])
    account.read(Entry({"text": "forgotten"}, "train", "a.jsonl", 3))

    with pytest.raises(WorkloadError, match="3 records were read, but 2 trained on"):
        account.write(tmp_path)
