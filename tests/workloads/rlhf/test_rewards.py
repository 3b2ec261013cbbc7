import pytest

from launcher.workloads.rlhf import rewards
from launcher.workloads.stage_run import WorkloadError


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("3 and 4 make 7.", "3 + 4 = 7\n#### 7", 1),
        ("It costs $1,234.50", "1234.5", 1),
        ("so x = \N{MINUS SIGN}3", "-3", 1),
        ("that is .5", "0.50", 1),
        ("pages 10-3", "-3", 0),
        ("1,2,3", "3", 1),
        ("7, or else 8", "7", 0),
        ("seven", "7", 0),
    ],
)
def test_the_last_number_counts_however_it_is_written(completion, answer, reward):
    assert rewards.same_number(completion, answer) == reward


def test_an_exact_match_forgives_only_outer_space():
    assert [rewards.exact_match(text, "New York") for text in (" New York\n", "new york", "New York.")] == [
        1,
        0,
        0,
    ]


def test_the_users_function_comes_from_the_snapshot_and_a_wrong_name_gets_a_hint(tmp_path):
    (tmp_path / "math.py").write_text("import math\ndef root(x):\n    return math.sqrt(x)\n")
    assert rewards.users_function("/gone/math.py:root", tmp_path)(9) == 3
    with pytest.raises(WorkloadError, match="Did you mean root"):
        rewards.users_function("/gone/math.py:rot", tmp_path)
