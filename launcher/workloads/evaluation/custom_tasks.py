"""Turns the user's records into tasks of lm-evaluation-harness."""

import contextlib
import json
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import datasets
from lm_eval.api.samplers import ContextSampler

from launcher.agent.records import warn
from launcher.settings.evaluation import CustomTask, HarnessSettings
from launcher.workloads.data.account import Account
from launcher.workloads.data.records import Record, Records, text_in
from launcher.workloads.data.shards import find_shards
from launcher.workloads.evaluation.answer_limits import stop_sequence, token_limit
from launcher.workloads.evaluation.trained_records import TrainedRecords
from launcher.workloads.stage_run import StageRun, WorkloadError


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
    """Reads a record as training does, so that the same records are held out."""
    return {"prompt": text_in(record, "prompt"), "completion": text_in(record, "completion")}


def _document(record: Record) -> Record:
    return {"text": text_in(record, "text")}


@dataclass(frozen=True)
class OwnTask:
    name: str
    settings: CustomTask
    rows: list[Record]
    """These records can be scored. Beyond `limit`, they still serve as few-shot examples."""
    account: Account

    @classmethod
    def read(cls, run: StageRun[HarnessSettings], name: str) -> "OwnTask":
        """Reads the records now, so that a broken one is found before a model is loaded."""
        task, account = run.settings.custom_tasks[name], Account()
        shape = {"multiple_choice": _question, "generation": _pair, "perplexity": _document}[task.type]
        records = Records(
            find_shards(task.path, task, "train"), task.val_share or 0.0, task.skip_broken_lines, shape
        )
        found = list(records.entries(account, only="validation" if task.val_share else None))
        trained = TrainedRecords.among(run, task.path, lambda: (entry.record for entry in found))
        rows = []
        for entry in trained.left_out_of(found, account):
            account.keep(replace(entry, side="validation"))
            rows.append(entry.record)
        if not rows:
            raise WorkloadError(f"custom_tasks.{name}: there are no records in {task.path}.")
        if shots := run.settings.num_fewshot if task.type != "perplexity" else 0:
            others = len(rows) - max(Counter(row["prompt"] for row in rows).values())
            if others < shots:
                raise WorkloadError(
                    f"num_fewshot is {shots}, but a question of custom_tasks.{name} has only {others} others "
                    "to take as examples. Lower it, or add records."
                )
        return cls(name, task, rows, account)

    def config(self, tokenizer: Any, width: int, limit: int | None) -> dict[str, Any]:
        """Returns the harness's task config for a model that has this tokenizer and takes `width` tokens."""
        rows = [
            {**row, "completion": row["completion"].strip()} if "completion" in row else row
            for row in self.rows
        ]
        table = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
        task = {"task": self.name, "custom_dataset": lambda **_: table, "test_split": "test"}
        if self.settings.type == "perplexity":
            return task | {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
        task |= {
            "doc_to_text": "prompt",
            "fewshot_split": "test",
            "fewshot_config": {"sampler": _OtherQuestions},
        }
        if self.settings.type == "multiple_choice":
            return task | {
                "output_type": "multiple_choice",
                "doc_to_choice": "choices",
                "doc_to_target": "answer",
            }
        match = {"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}
        scored, until = self.rows[:limit], self.settings.until
        return task | {
            "output_type": "generate_until",
            "doc_to_target": "completion",
            "generation_kwargs": {
                "until": [stop_sequence(row["completion"] for row in scored)]
                if until is None
                else list(until),
                "max_gen_toks": self._new_tokens(scored, tokenizer, width),
                "do_sample": False,
            },
            "metric_list": [{**match, "regexes_to_ignore": [r"^\s+", r"\s+$"]}],
        }

    def _new_tokens(self, rows: list[Record], tokenizer: Any, width: int) -> int:
        """Returns an answer's token limit. The harness cuts every prompt to leave that much room, so it is kept low."""
        prompts, answers = (
            [len(ids) for ids in tokenizer([row[column] for row in rows], verbose=False)["input_ids"]]
            for column in ("prompt", "completion")
        )
        key, asked = f"custom_tasks.{self.name}.max_new_tokens", self.settings.max_new_tokens
        limit = asked or max(max(answers) + 1, min(token_limit(answers, None, key), width - max(prompts)))
        if limit >= width:
            raise WorkloadError(
                f"custom_tasks.{self.name}: an answer of {limit} tokens leaves no room for a prompt in the "
                f"model's {width}. Raise max_context_width if it is set, or set {key} lower."
            )
        if cut := sum(length > width - limit for length in prompts):
            warn(
                f"custom_tasks.{self.name}: {cut} of {len(rows)} prompts lose their start, to leave {limit} of "
                f"the model's {width} tokens for the answer."
            )
        return token_limit(answers, limit, key)


class _OtherQuestions(ContextSampler):
    """Samples few-shot examples that ask another question. The harness's sampler skips only identical records."""

    def sample(self, n: int, eval_doc: Any = None, df: Any = None, **_: Any) -> list[Record]:
        chosen: dict[int, Record] = {}
        while len(chosen) < n:
            position = self.rnd.randrange(len(self.df))
            if (other := self.df[position])["prompt"] != eval_doc["prompt"]:
                chosen[position] = other
        return list(chosen.values())
