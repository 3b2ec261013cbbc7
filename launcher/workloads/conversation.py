"""Holds a conversation with a model, in the form that it was trained with."""

import os
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from launcher.settings.example_data import PromptFormat
from launcher.settings.model_source import ModelSource
from launcher.workloads import models
from launcher.workloads.data.chats import Message
from launcher.workloads.data.languages import first_target_token
from launcher.workloads.evaluation.subjects import context_width, placed, widen_on_a_cpu
from launcher.workloads.generation import generate
from launcher.workloads.models import model_files
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens.examples import Encoder
from launcher.workloads.tokens.labels import Labels
from launcher.workloads.tokens.prompting import PLAIN, Prompting, speak_alike
from launcher.workloads.tokens.template import UnwritableError
from launcher.workloads.training import input_model
from launcher.workloads.training.classification import Classification


@dataclass(frozen=True)
class Answer:
    answer: str
    stopped: bool


def load(source: str, settings: ModelSource, parent: str | None = None) -> models.Loaded:
    """Loads a model, an adapter or a checkpoint. `parent` stands in for a base whose path is another machine's."""
    transformers.logging.disable_progress_bar()
    adapter = model_files.find_adapter(source, settings.revision)
    is_elsewhere = adapter and adapter.base_model.startswith("/") and not os.path.isdir(adapter.base_model)
    loaded = input_model.load(source, settings, parent if is_elsewhere else None)
    widen_on_a_cpu(loaded.model)
    return placed(loaded)


def base_of(
    loaded: models.Loaded, folder: Path, first: str | None, revision: str | None
) -> tuple[str, str | None]:
    """Returns the model that training started from, and its revision. `first` is what the run's folder says."""
    if models.is_classifier(loaded.model.config):
        raise WorkloadError(
            "--base: the model is a classifier, and the one that it started from gives no labels."
        )
    adapter, base = model_files.find_adapter(folder), loaded.provenance and loaded.provenance.base
    if first:
        return first, revision
    if base and base.commit:
        return base.name, base.commit
    if adapter:
        return adapter.base_model, adapter.revision
    raise WorkloadError(f"--base: {folder} was pre-trained, or nothing says which model it started from.")


@dataclass
class Conversation:
    loaded: models.Loaded
    prompting: Prompting
    tools: list[dict[str, Any]] = field(default_factory=list)
    turns: list[Message] = field(default_factory=list)

    @classmethod
    def start(
        cls,
        loaded: models.Loaded,
        settings: PromptFormat,
        tools: list[dict[str, Any]],
        like: "Conversation | None",
    ) -> "Conversation":
        """Starts one. A base model is spoken to `like` the model that was trained from it."""
        if like:
            speak_alike(loaded.tokenizer, like.loaded.tokenizer)
        if loaded.kind is models.Kind.MASKED and not models.is_classifier(loaded.model.config):
            raise WorkloadError("this is a masked model, which fills in words and gives no answers.")
        return cls(loaded, Prompting.of(loaded.tokenizer, settings), tools)

    def ask(self, text: str, max_new_tokens: int, temperature: float, show: Callable[[str], None]) -> Answer:
        """Returns the answer, which `show` gets piece by piece. A chat remembers it; plain prompts stand alone."""
        model, tokenizer, prompting = self.loaded.model, self.loaded.tokenizer, self.prompting
        if models.is_classifier(model.config):
            show(label := self._classify(text))
            return Answer(label, True)
        is_chat = prompting.prompt_format != PLAIN or bool(self.tools)
        turns = [*self.turns, {"role": "user", "content": text}]
        width = context_width(model, None, 2**30)
        try:
            prompt = prompting.write(turns if is_chat else text, {"tools": self.tools})
            ids = Encoder(prompting, self.loaded.kind, width).source_ids(prompt)
        except UnwritableError as error:
            raise WorkloadError(f"{str(error).partition(';')[0]}.") from None
        room = width - len(ids) if self.loaded.kind is models.Kind.CAUSAL else width
        if room < 1 or len(ids) > width:
            raise WorkloadError(
                f"the prompt has {len(ids)} tokens, and the model takes {width}. Ask something shorter."
            )
        ends = prompting.end_ids(model)
        stream = _Stream(tokenizer, ends, show, keeps_tags=is_chat)
        sampling: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {}
        (completion,) = generate(
            model,
            [ids],
            ends,
            streamer=stream,
            seed=random.getrandbits(32),
            max_new_tokens=min(max_new_tokens, room),
            forced_bos_token_id=first_target_token(tokenizer),
            **sampling,
        )
        if is_chat:
            self.turns = [*turns, {"role": "assistant", "content": prompting.final_text(stream.text)}]
        return Answer(stream.text, completion.stopped)

    @torch.no_grad()
    def _classify(self, text: str) -> str:
        model, tokenizer = self.loaded.model, self.loaded.tokenizer
        task = Classification(Labels.of_model(model.config), tokenizer.pad_token_id)
        inputs = tokenizer(
            text, truncation=True, max_length=context_width(model, None, 2**30), return_tensors="pt"
        )
        return task.labels.shown(task.targets(task.logits(model, inputs.to(model.device)))[0])


class _Stream(transformers.TextStreamer):
    """Passes the answer on as it grows, without its stop token. Tags such as those around a tool call stay."""

    def __init__(
        self, tokenizer: Any, ends: set[int], show: Callable[[str], None], *, keeps_tags: bool
    ) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=not keeps_tags)
        self._ends, self._show, self.text = ends, show, ""

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or int(value.flatten()[-1]) not in self._ends:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        self._show(text)
