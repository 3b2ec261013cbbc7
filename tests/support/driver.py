"""Uses the launcher as a user would, from a scratch folder."""

import json
import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from launcher.agent import process_tree
from launcher.config.compose import Collection
from launcher.verbs import launching
from validations.errors import UsageError

ROOT = Path(__file__).parents[2]
SET_UP = "node_setup=[{step: command, run: 'echo set up node $NODE_RANK'}]"


class Driver:
    def __init__(self, folder):
        self.folder = folder
        self.results = folder / "results"
        self.env = {"HF_HUB_OFFLINE": "1"}
        """Added to the environment of each call. `online()` lets jobs reach the model hub."""
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            if process.poll() is None:
                process_tree.send([*process_tree.descendants(process.pid), process.pid], 9)
            process.communicate()

    def online(self):
        self.env.pop("HF_HUB_OFFLINE", None)
        return self

    def start(self, *arguments, env=None, **options):
        """The command line in the background."""
        process = subprocess.Popen(
            [sys.executable, ROOT / "main.py", *map(str, arguments)],
            **{
                "cwd": self.folder,
                "env": {**os.environ, **self.env, **(env or {})},
                "stdout": subprocess.PIPE,
                "stderr": subprocess.PIPE,
                "text": True,
                **options,
            },
        )
        self._started.append(process)
        return process

    def cli(self, *arguments, expect=0, **options):
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate()
        self._started.remove(process)
        assert expect in (None, process.returncode), f"{stdout}\n{stderr}\n{self._log_tails()}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def _log_tails(self):
        logs = sorted(self.results.glob("*/*/logs/*.log"), key=os.path.getmtime)[-4:]
        return "\n".join(f"--- {log}\n{log.read_text(errors='replace')[-3000:]}" for log in logs)

    def launch(self, *overrides, expect=0, **options):
        """Returns the run's folder."""
        return Path(json.loads(self.cli(*overrides, "json=true", expect=expect, **options).stdout)["run_dir"])

    def status(self, run):
        return json.loads(self.cli("status", run, "--json").stdout)

    def stages(self, run):
        """The status of each stage, by name."""
        return {stage["name"]: stage for stage in self.status(run)["stages"]}

    def _draft(self, overrides, collection):
        return launching.draft([*map(str, overrides), "dry_run=true"], Collection(**collection))

    def dry_run(self, *overrides, **collection):
        """In this process. Returns the run's folder."""
        with chdir(self.folder):
            return launching.write(
                self._draft(overrides, collection), ["main.py", *map(str, overrides)]
            ).target.folder

    def plan(self, *overrides, **collection):
        with chdir(self.folder):
            return launching.plan_draft(self._draft(overrides, collection), "abcde")[1]

    def refused(self, *overrides, **collection):
        """The message for a config that is refused before anything is written."""
        before = set(self.results.glob("*"))
        with pytest.raises(UsageError) as refusal:
            self.dry_run(*overrides, **collection)
        assert set(self.results.glob("*")) == before
        return str(refusal.value)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def script(self, text, key="training_cfg"):
        """The overrides that run this Python code once a node, without the cost of importing torch."""
        return f"{key}.entry_script={self.write(f'{key}/script.py', text)}", f"{key}.launcher=python"


def metrics(stage_folder):
    return [json.loads(line) for line in (stage_folder / "metrics.jsonl").read_text().splitlines()]
