"""Stands in for the few calls of vLLM that the launcher makes, on plain transformers.

Like vLLM, it cannot compute while asleep, and loses its weights in a deep sleep.
"""

import os
from types import SimpleNamespace

import torch
import transformers

SamplingParams = SimpleNamespace


class LLM:
    def __init__(self, model, dtype, **options):
        transformers.logging.disable_progress_bar()
        self.llm_engine, self._source, self._dtype = self, model, dtype
        self._asleep, self._adapters, self._queue = set(), {}, []
        self.collective_rpc("reload_weights")
        self._first_head = self._model.lm_head

    def collective_rpc(self, method):
        assert method == "reload_weights" and "weights" not in self._asleep
        self._model = transformers.AutoModelForCausalLM.from_pretrained(self._source, dtype=self._dtype)
        if os.environ.get("STAND_IN_KEEPS_HEAD"):
            self._model.lm_head = getattr(self, "_first_head", self._model.lm_head)

    def sleep(self, level):
        print(f"the stand-in sleeps at level {level}", flush=True)
        self._asleep = {"weights", "kv_cache"}
        self._model = None if level == 2 else self._model

    def wake_up(self, tags):
        self._asleep -= set(tags)

    def reset_prefix_cache(self):
        return True

    def remove_lora(self, number):
        self._model = self._adapters.pop(number).unload()

    def enqueue(self, prompts, params, lora_request, use_tqdm):
        assert not self._asleep
        if lora_request and lora_request.lora_int_id not in self._adapters:
            import peft

            self._adapters[lora_request.lora_int_id] = peft.PeftModel.from_pretrained(
                self._model, lora_request.lora_path
            )
        self._queue = [(str(n), one["prompt_token_ids"], params[n]) for n, one in enumerate(prompts)]

    def has_unfinished_requests(self):
        return bool(self._queue)

    @torch.no_grad()
    def step(self):
        name, prompt, params = self._queue.pop()
        done = {"request_id": name, "prompt_token_ids": prompt, "finished": True}
        if wanted := getattr(params, "logprob_token_ids", None):
            row = self._model(torch.tensor([prompt])).logits[0, -1].float().log_softmax(0)
            answer = SimpleNamespace(logprobs=[_noted(wanted[0], row[wanted[0]])])
            return [SimpleNamespace(**done, outputs=[answer])]
        draws, answer = torch.Generator().manual_seed(params.seed), SimpleNamespace(token_ids=[], logprobs=[])
        while len(ids := answer.token_ids) < params.max_tokens and not set(ids) & set(params.stop_token_ids):
            logits = self._model(torch.tensor([prompt + ids])).logits[0, -1].float()
            row = (logits / params.temperature).log_softmax(0)
            ids.append(token := int(torch.multinomial(row.exp(), 1, generator=draws)))
            error = float(os.environ.get("STAND_IN_ERROR", 0)) * (token % 3 - 1)
            answer.logprobs.append(_noted(token, row[token] + error))
        return [SimpleNamespace(**done, outputs=[answer])]


def _noted(token, log_prob):
    return {token: SimpleNamespace(logprob=float(log_prob))}
