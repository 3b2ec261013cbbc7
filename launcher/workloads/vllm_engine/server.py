"""Runs one vLLM engine, and answers the process that started it. It needs no package but vLLM.

python -m launcher.workloads.vllm_engine.server DESCRIPTOR FOLDER

FOLDER holds the newest weights: the whole model, or the adapter for a model that the first question names.
"""

import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from launcher.workloads.vllm_engine.messages import Message, receive, send

_BEAT_SECONDS = 2.0
_LONGEST_START = 3600
"""Loading and compiling show no progress, and are given this many seconds."""


class Server:
    def __init__(self, parent: Connection, folder: str) -> None:
        self._parent, self._folder = parent, folder
        self._adapter: Any = None
        self._has_adapter = self._sleeps = self._is_asleep = False

    def start(self, question: Message) -> None:
        options, started = {"model": self._folder, **question["options"]}, threading.Event()
        self._has_adapter = options.get("enable_lora", False)
        self._sleeps = options.get("enable_sleep_mode", False)

        def beat() -> None:
            deadline = time.monotonic() + _LONGEST_START
            while not started.wait(_BEAT_SECONDS) and time.monotonic() < deadline:
                send(self._parent, {})

        (beating := threading.Thread(target=beat)).start()
        try:
            import vllm

            self._llm = vllm.LLM(**options)
        finally:
            started.set()
            beating.join()
        if self._has_adapter:
            self._take_adapter()

    def load(self, _: Message) -> None:
        """Wakes up, and takes the folder's weights."""
        if self._is_asleep:
            self._llm.wake_up(tags=["weights"])
        if self._has_adapter:
            self._take_adapter()
        else:
            self._llm.collective_rpc("reload_weights")
        if self._is_asleep:
            self._llm.wake_up(tags=["kv_cache"])
        self._is_asleep = False
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("it kept what it had computed with the old weights")

    def _take_adapter(self) -> None:
        from vllm.lora.request import LoRARequest

        number = self._adapter.lora_int_id if self._adapter else 0
        if number:
            self._llm.llm_engine.remove_lora(number)
        self._adapter = LoRARequest(f"adapter-{number + 1}", number + 1, self._folder)

    def rest(self, _: Message) -> None:
        """Gives the GPU's memory back. A base model waits in host memory; trained weights will be new anyway."""
        if self._sleeps and not self._is_asleep:
            self._llm.sleep(level=1 if self._has_adapter else 2)
            self._is_asleep = True

    def sample(self, question: Message) -> list[Any]:
        """Returns the tokens and their log-probabilities for each pair of a prompt and a seed."""
        sampling = {**question["sampling"], "logprobs": 0}
        outputs = self._run([(prompt, sampling | {"seed": seed}) for prompt, seed in question["requests"]])
        answers = (output.outputs[0] for output in outputs)
        return [(list(answer.token_ids), _chosen(answer.token_ids, answer.logprobs)) for answer in answers]

    def score(self, question: Message) -> list[Any]:
        """Returns, as this engine's one result, the log-probability of each token of `rows` but their first."""
        # `prompt_logprobs` would be shorter, but fails beside an adapter.
        asked = [(row[:place], row[place]) for row in question["rows"] for place in range(1, len(row))]
        outputs = self._run(
            [(before, {"max_tokens": 1, "logprob_token_ids": [token]}) for before, token in asked]
        )
        scored = zip(asked, outputs, strict=True)
        return [[output.outputs[0].logprobs[0][token].logprob for (_, token), output in scored]]

    def _run(self, requests: list[tuple[list[int], Message]]) -> list[Any]:
        from vllm import SamplingParams

        # Only the given stop tokens end an answer.
        params = [SamplingParams(ignore_eos=True, detokenize=False, **sampling) for _, sampling in requests]
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        self._llm.enqueue(prompts, params, lora_request=self._adapter, use_tqdm=False)
        engine, finished, last_beat = self._llm.llm_engine, list[Any](), time.monotonic()
        while engine.has_unfinished_requests():
            finished += [output for output in engine.step() if output.finished]
            if time.monotonic() > last_beat + _BEAT_SECONDS:
                send(self._parent, {})
                last_beat = time.monotonic()
        finished.sort(key=lambda output: int(output.request_id))
        if [list(output.prompt_token_ids) for output in finished] != [prompt for prompt, _ in requests]:
            raise RuntimeError("it answered other prompts than it was given")
        return finished


def _chosen(tokens: Any, candidates: Any) -> list[float]:
    return [own[token].logprob for token, own in zip(tokens, candidates, strict=True)]


def main(descriptor: str, folder: str) -> None:
    # The job's end is the trainer's to handle, and it needs this rollout for its last checkpoint.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT})
    os.set_inheritable(int(descriptor), False)
    parent = Connection(int(descriptor))
    server = Server(parent, folder)
    try:
        while True:
            question = receive(parent)
            try:
                reply = {"results": getattr(server, question["do"])(question) or []}
            except Exception as error:
                traceback.print_exc()
                reply = {"error": " ".join(f"{type(error).__name__}: {error}".split())}
            send(parent, reply)
    finally:
        # The parent is gone. vLLM's workers are in this group, and would keep their GPUs.
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
