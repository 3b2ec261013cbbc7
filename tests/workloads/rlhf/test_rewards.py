import copy
import signal

import pytest

from launcher.workloads.rlhf import numbers, rewards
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
        ("1/8", "3/8", 0),
        (r"\boxed{7{,}250}", "7250", 1),
        ("0.00001", "1e-05", 1),
        ("0.0000001", "2e-7", 0),
        ("that is 6/16 of it", "0.375", 1),
        (r"so $\boxed{\dfrac{3}{8}}$, after 2 steps", "3/8", 1),
        (r"\boxed{x = 12 \text{ cm}}", "12", 1),
        (r"It is $\sqrt{12}$.", r"2\sqrt{3}", 1),
        (r"It is $\sqrt{3}$.", "3", 0),
        (r"half is \frac{1}{2}, so 5", "5", 1),
        (r"$2.5 \times 10^{3}$", "2500", 1),
        ("3+4", "7", 0),
        ("答案是-12。", "(-12)", 1),
        ("1/0", "1/0", 0),
        ("1e999999999", "1", 0),
    ],
)
def test_the_last_number_counts_however_it_is_written(completion, answer, reward):
    assert numbers.same_number(completion, answer) == reward


@pytest.mark.slow
def test_a_number_too_large_to_work_out_earns_nothing_and_leaves_no_alarm_set():
    handler = signal.getsignal(signal.SIGALRM)
    assert numbers.same_number(r"\boxed{9^{9^{9^9}}}", "1") == 0
    assert signal.getsignal(signal.SIGALRM) == handler


def test_a_chats_completion_is_text_and_still_serves_as_its_message():
    message, prompt = {"role": "assistant", "content": "Yes."}, [{"role": "user", "content": "Well?"}]
    text = copy.deepcopy(rewards.as_text([message]))
    assert (text, len(text), text[0], text[-1], text[1:], "> " + text) == (
        "Yes.",
        4,
        "Y",
        ".",
        "es.",
        "> Yes.",
    )
    assert (text[0]["content"], text[-1].get("role"), prompt + text) == (
        "Yes.",
        "assistant",
        [*prompt, message],
    )
    assert rewards.as_text([{**message, "content": ""}])[0]["content"] == ""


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
