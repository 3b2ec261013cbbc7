"""The user's records as tasks of lm-evaluation-harness."""

import contextlib
import json
from typing import Any

import datasets

from launcher.stages.evaluation import CustomTask
from launcher.workloads.data.records import Record, Records, text_in
from launcher.workloads.data.shards import find_shards
from launcher.workloads.stage_run import WorkloadError


def _question(record: Record) -> Record:
    choices, answer = record.get("choices"), record.get("answer")
    is_table = isinstance(choices, str)
    if is_table:
        with contextlib.suppress(ValueError):
            choices = json.loads(record["choices"])
    if not isinstance(choices, list) or len(choices) < 2:
        raise ValueError("""'choices' must be a list of two or more, such as ["yes", "no"]""")
    choices = [text_in({"choices": choice}, "choices") for choice in choices]
    if not all(choices):
        raise ValueError("one of the 'choices' is empty")
    spelled = text_in(record, "answer")
    is_position = spelled.isdecimal() and int(spelled) < len(choices)
    if spelled in choices and not isinstance(answer, int):
        number = choices.index(spelled)
        # In a CSV file a number cannot be told from text.
        if is_table and is_position and number != int(spelled):
            raise ValueError(f"'answer' is {spelled}, which could be a choice or a position. Use JSONL")
    elif is_position:
        number = int(spelled)
    else:
        raise ValueError(
            f"'answer' is {answer!r}; give one of the choices, or a position from 0 to {len(choices) - 1}"
        )
    return {"prompt": text_in(record, "prompt"), "choices": choices, "answer": number}


def _pair(record: Record) -> Record:
    return {"prompt": text_in(record, "prompt"), "completion": text_in(record, "completion").strip()}


def _document(record: Record) -> Record:
    return {"text": text_in(record, "text")}


def task_config(name: str, task: CustomTask) -> dict[str, Any]:
    """Reads the records now, so that a broken one is found before a model is loaded."""
    shape = {"multiple_choice": _question, "generation": _pair, "perplexity": _document}[task.type]
    records = Records(
        find_shards(task.path, task, "train"), task.val_share or 0.0, task.skip_broken_lines, shape
    )
    rows = list(records.validation() if task.val_share else records)
    if not rows:
        raise WorkloadError(f"custom_tasks.{name}: there are no records in {task.path}.")
    table = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
    return {"task": name, "custom_dataset": lambda **_: table, "test_split": "test", **_method(task)}


def _method(task: CustomTask) -> dict[str, Any]:
    if task.type == "multiple_choice":
        return {
            "output_type": "multiple_choice",
            "doc_to_text": "prompt",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
        }
    if task.type == "perplexity":
        return {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    match = {"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}
    return {
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "completion",
        "generation_kwargs": {
            "until": list(task.until),
            "max_gen_toks": task.max_new_tokens,
            "do_sample": False,
        },
        "metric_list": [{**match, "regexes_to_ignore": [r"^\s+", r"\s+$"]}],
    }
