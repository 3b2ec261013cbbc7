"""Writes the section of a model card that shows how to run each format."""

import json
from collections.abc import Iterator
from typing import Any

from launcher.settings.export import ExportSettings
from launcher.workloads import models
from launcher.workloads.export import prompting
from launcher.workloads.models import Kind, Loaded


def section(settings: ExportSettings, loaded: Loaded, gguf_file: str | None) -> Iterator[str]:
    config, place = loaded.model.config, settings.push_to_hub or "."
    is_classifier = models.is_classifier(config)
    yield "## Use"
    if is_classifier and config.num_labels > 1:
        labels = ", ".join(_literal(label) for _, label in sorted(config.id2label.items()))
        yield f"The labels, in the order of the logits:\n\n    {labels}"
    if "huggingface" in settings.formats:
        yield _block("python", _python(loaded, place))
        if loaded.kind is Kind.CAUSAL and not is_classifier:
            yield f"Where vLLM supports the architecture, `vllm serve {place}` serves this model."
    if gguf_file:
        yield "With llama.cpp, or with Ollama:"
        ollama = "ollama create my-model -f gguf/Modelfile && ollama run my-model"
        yield _block("sh", [f"llama-server -m gguf/{gguf_file}", ollama])
        if system := prompting.system_prompt(loaded.tokenizer):
            yield f"Chats get this system prompt by default. Start plain prompts with it:\n\n    {_literal(system)}"
    if "onnx" in settings.formats:
        yield "`onnx/model.onnx` maps token ids to logits, in float32 and with no key-value cache."


def _python(loaded: Loaded, place: str) -> Iterator[str]:
    config = loaded.model.config
    has_labels = models.is_classifier(config) and config.num_labels > 1
    loader = models.auto_class_of(config).__name__
    yield f"from transformers import {loader}, AutoTokenizer{', pipeline' if has_labels else ''}\n"
    yield f'model = {loader}.from_pretrained("{place}")'
    yield f'tokenizer = AutoTokenizer.from_pretrained("{place}")'
    if has_labels:
        yield 'classify = pipeline("text-classification", model=model, tokenizer=tokenizer)'
        yield 'print(classify("Some text."))'
    elif models.is_classifier(config):
        yield 'print(model(**tokenizer("Some text.", return_tensors="pt")).logits.item())'
    elif loaded.kind is Kind.CAUSAL and prompting.takes_chats(loaded.tokenizer):
        yield from _chat(loaded.tokenizer)
    elif loaded.kind is not Kind.MASKED:
        yield 'output = model.generate(**tokenizer("Some text", return_tensors="pt"), max_new_tokens=40)'
        yield "print(tokenizer.decode(output[0], skip_special_tokens=True))"


def _chat(tokenizer: Any) -> Iterator[str]:
    yield "messages = ["
    if system := prompting.system_prompt(tokenizer):
        yield f'    {{"role": "system", "content": {_literal(system)}}},'
    yield '    {"role": "user", "content": "Hello!"},\n]'
    yield "inputs = tokenizer.apply_chat_template("
    yield '    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"\n)'
    yield "output = model.generate(**inputs, max_new_tokens=40)"
    yield 'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))'


def _literal(text: str) -> str:
    """Returns a string as Python and JSON read it. It is one line, so it cannot end a block of code."""
    return json.dumps(text, ensure_ascii=False)


def _block(language: str, lines: Iterator[str] | list[str]) -> str:
    return "\n".join([f"```{language}", *lines, "```"])
