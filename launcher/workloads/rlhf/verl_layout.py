"""Reads data and calls reward functions that were written for verl."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from launcher.workloads.data.cells import unpacked
from launcher.workloads.data.records import Record
from launcher.workloads.stage_run import WorkloadError

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
"""verl passes these by name, in this order, or by their plurals for a whole batch, as its reward manager has it."""


def with_answer(record: Record) -> Record:
    """Returns the record with its `reward_model.ground_truth` as the `answer`, unless it has one."""
    truth = _ground_truth(record.get("reward_model"))
    return record if "answer" in record or truth is None else {**record, "answer": truth}


def _ground_truth(cell: object) -> Any:
    cell = unpacked(cell)
    return cell.get("ground_truth") if isinstance(cell, dict) else None


def from_verl(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function with one of verl's signatures as one that TRL can call, and any other as it is."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:
        return function
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    is_batch, by_name = "solution_strs" in parameters, "solution_str" in parameters
    if "completions" in parameters or not (is_batch or by_name or (len(parameters) >= 4 and not takes_any)):
        return function

    def call(values: Sequence[Any], ending: str = "") -> Any:
        if not (is_batch or by_name):
            return function(*values)
        named = {name + ending: value for name, value in zip(_ARGUMENTS, values, strict=True)}
        return function(**{name: value for name, value in named.items() if takes_any or name in parameters})

    def results(completions: Sequence[str], columns: Mapping[str, Any]) -> Any:
        arguments = _arguments(completions, columns)
        return call(arguments, "s") if is_batch else list(map(call, zip(*arguments, strict=True)))

    def reward(completions: Sequence[str], **columns: Any) -> list[Any]:
        return list(map(_score, results(completions, columns)))

    async def awaited_reward(completions: Sequence[str], **columns: Any) -> list[Any]:
        pending = results(completions, columns)
        return list(map(_score, await (pending if is_batch else asyncio.gather(*pending))))

    wrapper = awaited_reward if inspect.iscoroutinefunction(function) else reward
    wrapper.__name__ = getattr(function, "__name__", "compute_score")
    return wrapper


def _arguments(completions: Sequence[str], columns: Mapping[str, Any]) -> list[list[Any]]:
    if "reward_model" not in columns:
        raise WorkloadError(
            "grpo.function has verl's signature, and the data has no column reward_model with its ground_truth."
        )
    absent = [None] * len(completions)
    return [
        list(columns.get("data_source", absent)),
        list(map(str, completions)),
        list(map(_ground_truth, columns["reward_model"])),
        [unpacked(cell) or {} for cell in columns.get("extra_info", absent)],
    ]


def _score(result: Any) -> Any:
    """Returns the number in a result, which may have further figures. None counts as 0, as in verl."""
    if isinstance(result, Mapping):
        if "score" not in result:
            raise WorkloadError(f"grpo.function returned {result!r:.80}, which has no key 'score'.")
        return result["score"]
    if isinstance(result, list | tuple) and result:
        return result[0]
    return 0.0 if result is None else result
