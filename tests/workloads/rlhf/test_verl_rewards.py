"""The rules that a record's `data_source` picks. verl's own functions give the same scores."""

import pytest

from launcher.workloads.rlhf.verl_rewards import by_data_source
from launcher.workloads.stage_run import WorkloadError

CASES = [
    ("openai/gsm8k", "#### 7\nso #### 1,200", "1200", 1),
    ("openai/gsm8k", "1200", "1200", 0),
    ("openai/gsm8k", "#### 1200.0", "1200", 0),
    ("openai/gsm8k", "#### 1200" + " " * 300, "1200", 0),
    ("lighteval/MATH", r"\boxed{3} or $\boxed{x = \dfrac12}$.", "0.5", 1),
    ("lighteval/MATH", r"\boxed{\left(\sqrt3, .5^\circ\right)\text{ cm}}", r"(\sqrt{3},0.5)", 1),
    ("lighteval/MATH", r"$\boxed 3/4$", r"\frac{3}{4}", 1),
    ("HuggingFaceH4/MATH-500", r"\boxed{2/4}", r"\frac{1}{2}", 0),
    ("HuggingFaceH4/MATH-500", r"\boxed{\frac{1}{2}", r"\frac{1}{2}", 0),
    ("math_dapo", "Answer: 5\nANSWER : $x=\\boxed{1,000}$ dollars\nDone.", "1000", 1),
    ("aime2024", r"\boxed{1000}", "1000", -1),
    ("aime2024", "Answer: 1000.", "1000", -1),
    (
        "searchR1_nq",
        "<answer>Rome</answer><answer> The Hague! </answer>",
        {"target": ["Den Haag", "hague"]},
        1,
    ),
    ("searchR1_nq", "<answer>Rome</answer>" * 11, {"target": "Rome"}, 0.25),
    ("searchR1_popqa", "Rome", {"target": ["Rome"]}, 0),
]


@pytest.mark.parametrize(("source", "completion", "truth", "score"), CASES)
def test_a_rule_scores_the_last_marked_answer_by_its_spelling(source, completion, truth, score):
    assert by_data_source(source, completion, truth) == score


@pytest.mark.parametrize(
    ("source", "words"),
    [("taco", "data_source 'taco'"), (None, "no data_source"), ("searchR1_nq", "`target`")],
)
def test_a_record_that_no_rule_can_score_is_an_error(source, words):
    with pytest.raises(WorkloadError, match=words):
        by_data_source(source, "", "")
