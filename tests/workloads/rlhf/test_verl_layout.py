"""Reward functions and data that were written for verl."""

import asyncio

import pytest

from launcher.workloads.data.shapes import as_prompt
from launcher.workloads.rlhf.verl_layout import from_verl, with_answer
from launcher.workloads.stage_run import WorkloadError

BATCH = {
    "prompts": ["a", "b"],
    "completions": ["4", "5"],
    "data_source": ["sums", "sums"],
    "reward_model": [{"ground_truth": "4"}, '{"ground_truth": "6"}'],
    "extra_info": [{"bonus": 2}, None],
}


def by_name(ground_truth, solution_str, extra_info):
    return {"score": (solution_str == ground_truth) + extra_info.get("bonus", 0)}


def by_position(task, completion, reference, extra):
    return (3, "details") if (task, completion) == ("sums", reference) else None


def in_batches(data_sources, solution_strs, ground_truths, extra_infos, **rest):
    return [3 * (text == truth) for text, truth in zip(solution_strs, ground_truths, strict=True)]


async def awaited(data_source, solution_str, ground_truth, extra_info=None):
    return 3 * (solution_str == ground_truth)


@pytest.mark.parametrize("function", [by_name, by_position, in_batches, awaited])
def test_each_of_verls_signatures_gets_its_arguments(function):
    scores = from_verl(function)(**BATCH)
    assert (asyncio.run(scores) if function is awaited else scores) == [3, 0]


def test_a_function_for_trl_is_left_alone():
    for function in (lambda completions, a, b, c: 0, lambda prompts, a, b, c, **rest: 0, lambda **all: 0):
        assert from_verl(function) is function


def test_data_without_a_ground_truth_is_named():
    with pytest.raises(WorkloadError, match="no column reward_model"):
        from_verl(by_name)(completions=["4"], answer=["4"])


def test_the_ground_truth_serves_our_own_rewards_as_the_answer():
    row = {
        "prompt": "2+2?",
        "reward_model": {"ground_truth": "4"},
        "extra_info": {"why": "two and two make four"},
    }
    assert with_answer(as_prompt(row, as_chat=True, strict=True))["answer"] == "4"
    assert with_answer({**row, "answer": "four"})["answer"] == "four"
