"""Starts the real llama.cpp and Ollama on loopback. `.ci/run` installs them; ones on `PATH` serve too."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from launcher.agent import process_tree
from tests.support.testbeds import unavailable
from tests.support.waiting import until

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    testbed = Path.home() / ".cache" / f"{name.partition('-')[0]}-testbed/bin"
    return shutil.which(name, path=testbed) or shutil.which(name) or unavailable(f"{name} is not installed")


@dataclass
class Server:
    url: str
    env: dict

    def post(self, path, **body):
        request = urllib.request.Request(self.url + path, json.dumps(body).encode())
        try:
            with _DIRECT.open(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{path}: {error.read().decode()}") from None


class LlamaServer(Server):
    def tokenize(self, text):
        return self.post("/tokenize", content=text, add_special=True, parse_special=True)["tokens"]

    def complete(self, ids, count, **options):
        return self.post(
            "/completion", prompt=ids, n_predict=count, temperature=0, return_tokens=True, **options
        )

    def log_probabilities(self, ids, size):
        """Returns those of the next token."""
        # The server reports nothing for a token that is half of a character.
        answer = self.complete(ids, 1, n_probs=size, grammar='root ::= "a"')
        listed = answer["completion_probabilities"][0]["top_logprobs"]
        return torch.tensor([entry["logprob"] for entry in sorted(listed, key=lambda entry: entry["id"])])

    def chat(self, messages, count):
        answer = self.post("/v1/chat/completions", messages=messages, max_tokens=count, temperature=0)
        return answer["choices"][0]["message"]["content"], answer["choices"][0]["finish_reason"]


class Ollama(Server):
    def create(self, name, modelfile):
        env = {**self.env, "OLLAMA_HOST": self.url}
        command = [program("ollama"), "create", name, "-f", modelfile]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def chat(self, name, messages, count, **more):
        options = {"num_predict": count, "num_thread": 1, "num_ctx": 512}
        return self.post("/api/chat", model=name, messages=messages, stream=False, options=options, **more)

    def prompt_for(self, name, messages):
        return self.chat(name, messages, 1, _debug_render_only=True)["_debug_info"]["rendered_template"]


@contextmanager
def _serving(kind, command, announcement, **variables):
    with tempfile.TemporaryDirectory() as home, open(log := Path(home, "log"), "w") as output:
        env = {"PATH": os.environ["PATH"], "HOME": home, "OMP_NUM_THREADS": "1", **variables}
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output)

        def address():
            said = log.read_text(errors="replace")
            assert process.poll() is None, said[-3000:]
            return re.search(announcement + r"(127\.0\.0\.1:\d+)", said)

        try:
            yield kind(f"http://{until(address)[1]}", env)
        finally:
            process_tree.send([*process_tree.descendants(process.pid), process.pid], 9)
            process.wait()


def llama_server(file):
    # Port 0 lets the system choose. The cache is fp32 so that only the file can cause a difference.
    options = (
        "--host 127.0.0.1 --port 0 --offline -t 1 -c 512 -np 1 -ctk f32 -ctv f32 -fa off -fit off --no-warmup"
    )
    command = [program("llama-server"), "-m", file, *options.split()]
    return _serving(LlamaServer, command, "server is listening on http://")


def ollama_server():
    variables = {"OLLAMA_HOST": "127.0.0.1:0", "OLLAMA_NO_CLOUD": "1"}
    return _serving(Ollama, [program("ollama"), "serve"], "Listening on ", **variables)
