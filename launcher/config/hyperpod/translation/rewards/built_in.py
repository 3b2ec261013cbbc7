"""Scores completions as verl does for a recipe that names no function of its own."""

import re

from launcher.workloads.stage_run import WorkloadError

_LAST_CHARACTERS = 300


def gsm8k(solution_str: str, ground_truth: object) -> float:
    """Returns 1 if the last number behind `#### ` near the end is spelled as the answer is, but for commas."""
    numbers = re.findall(r"#### (-?[0-9.,]+)", solution_str[-_LAST_CHARACTERS:])
    return float(bool(numbers) and numbers[-1].replace(",", "") == str(ground_truth))


def by_data_source(data_source: object, solution_str: str, ground_truth: object) -> float:
    if data_source != "openai/gsm8k":
        raise WorkloadError(
            f"the data has the data_source {data_source!r}, and of verl's own rewards only that of openai/gsm8k is "
            "here. Name a function in custom_reward_function.path, or compare with reward_model.ground_truth by "
            "recipes.grpo.rewards=[number] or [exact_match]."
        )
    return gsm8k(solution_str, ground_truth)
