"""How fast training through the launcher starts and runs, against a plain TRL script (plain_trl.py). Offline.

Work. A Llama of 4.5M parameters with random weights is tuned for one pass over paragraphs of Python's language
reference, at their natural lengths; the first quarter of each is its prompt. Everyone uses float32, one thread,
one process under torchrun, batches of 8, the same peak learning rate, and no validation. Ours is started by
`main.py` on `local`.

Speed. The same probe (step_probe.py) counts the tokens that are not padding in each contestant, and holds it
after each optimiser step. So contestants take turns step by step, and a change in the machine's load meets all
alike. The first step and the saving after the last are left out. CPU time is that of the training process and of
all above it (torchrun, the agent, their shells), but not of the `main.py` that shows the log.

- "Same settings": neither packs or recomputes activations, and TRL gets our schedule and our very batches.
- "Defaults": each keeps its own packing, activation checkpointing, schedule and shuffling, once for each seed.
  TRL's default of bf16 is turned off, since on many CPUs it alone would decide the race.
- Part of any lead over TRL belongs to the CPU: there, TRL computes logits at every position, and again in the
  backward pass, while ours computes them once and only for targets. Ours against ours shows packing alone.

Loss. One function here gives every final model's mean loss on the completions of held-out paragraphs, one example
at a time. Losses count as equal within 1%. That no packed example attends to another is shown by
`test_no_packed_example_attends_to_another` in tests/workloads/training/test_examples.py.

Start. The clock runs from the start of the back end's submit.sh to the first line of a user's script, or to the
first forward pass of training. The yardstick is the same script, or the TRL script, started directly under the same
process launcher. They take turns, and what is added is the median of the pairs' differences. Ours does not
import a DeepSpeed that it does not use; the probe spares TRL that too, so that it hides none of our cost.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
import transformers

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from launcher.agent.group import free_port  # noqa: E402
from launcher.settings.builtin_data import BUILTINS  # noqa: E402
from launcher.workloads.data.tokenizer import train_tokenizer  # noqa: E402
from launcher.workloads.training.data_order import Stream  # noqa: E402

BATCH, LEARNING_RATE, HELD_OUT, LOSS_TOLERANCE = 8, 5e-4, 100, 0.01
WORDS = range(8, 201)
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
SITE = "import os\nif 'LOCAL_RANK' in os.environ:\n    import step_probe\n    step_probe.watch_steps()\n"

OURS, TRL = "ours, defaults", "TRL, defaults in float32"
OURS_PADDED, TRL_SAME = "ours, no packing", "TRL, same settings (no activation checkpointing)"


@dataclass(frozen=True)
class Seconds:
    wall: float
    cpu: float


class Contestant:
    """A program that has run up to its first report, and goes on only when it is given a turn."""

    def __init__(self, command: Sequence[str], folder: Path, import_path: Sequence[Path]) -> None:
        folder.mkdir()
        self.folder, self._is_launched = folder, str(ROOT / "main.py") in command
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        environment |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
        environment |= {"HF_HUB_OFFLINE": "1", "BENCHMARK_SOCKET": str(folder / "socket")}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, import_path))
        with socket.socket(socket.AF_UNIX) as server, (folder / "log").open("wb") as log:
            server.bind(environment["BENCHMARK_SOCKET"])
            server.listen()
            began = time.time()
            self._process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )
            self._line = self._accept(server)
        report = self._report()
        if self._is_launched:
            # The first thing that submit.sh does is to write this file.
            began = next(folder.glob("results/*/host")).stat().st_mtime
        wall = time.time() - began
        trainer = psutil.Process(report["pid"])
        outside = self._process.pid if self._is_launched else os.getpid()
        self._chain = list(itertools.takewhile(lambda p: p.pid != outside, [trainer, *trainer.parents()]))
        self.start, self.steps = Seconds(wall, self._cpu()), Seconds(0, 0)
        self._turns = self.tokens = self.positions = 0

    def step(self) -> None:
        cpu, began = self._cpu(), time.perf_counter()
        self._line.write(b".")
        report = self._report()
        self._turns += 1
        if self._turns == 1:
            return
        self.tokens += report["tokens"]
        self.positions += report["positions"]
        self.steps = Seconds(
            self.steps.wall + time.perf_counter() - began, self.steps.cpu + self._cpu() - cpu
        )

    def finish(self) -> None:
        self._line.write(b".")
        if self._line.readline() or self._process.wait():
            raise self._failure()

    def close(self) -> None:
        """A program that still waits for a turn ends when its line does."""
        self._line.close()
        self._process.wait()

    @property
    def output(self) -> Path:
        return next(self.folder.glob("results/*/fine_tuning/output" if self._is_launched else "output"))

    def _accept(self, server: socket.socket) -> Any:
        server.settimeout(1)
        while self._process.poll() is None:
            try:
                with server.accept()[0] as line:
                    return line.makefile("rwb", buffering=0)
            except TimeoutError:
                continue
        raise self._failure()

    def _report(self) -> dict[str, int]:
        if not (line := self._line.readline()):
            self.close()
            raise self._failure()
        return dict(json.loads(line))

    def _cpu(self) -> float:
        """With that of their children that have ended."""
        return float(sum(sum(process.cpu_times()[:4]) for process in self._chain))

    def _failure(self) -> SystemExit:
        return SystemExit(f"{self._process.args!r} failed:\n{(self.folder / 'log').read_text()[-3000:]}")


class Bench:
    """The model, the data and the contestants' commands, all in one folder."""

    def __init__(self, folder: Path, steps: int) -> None:
        self.folder, self.steps, self._numbers = folder, steps, itertools.count()
        texts = [record["text"] for record in BUILTINS["python_reference"]()]
        paragraphs = [paragraph.split() for text in texts for paragraph in text.split("\n\n")]
        pairs = [_pair(words) for words in paragraphs if len(words) in WORDS]
        random.Random(0).shuffle(pairs)
        self.held_out, self.examples = pairs[:HELD_OUT], pairs[HELD_OUT:][: steps * BATCH]
        if len(self.examples) < steps * BATCH:
            sys.exit(f"there is text for only {len(self.examples) // BATCH} steps")
        self.model = train_tokenizer(texts, 4096, folder / "model")
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(self.model)
        special = {
            f"{name}_token_id": getattr(self.tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")
        }
        config = transformers.AutoConfig.for_model(
            "llama", vocab_size=len(self.tokenizer), tie_word_embeddings=True, **SIZES, **special
        )
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(self.model)
        for name in ("probe", "site", "script"):
            (folder / name).mkdir()
        shutil.copy(ROOT / "benchmarks/step_probe.py", folder / "probe")
        (folder / "site/sitecustomize.py").write_text(SITE)
        (folder / "script/first_line.py").write_text("import step_probe; step_probe.report()\n")

    def ours(self, seed: int, *overrides: str) -> Contestant:
        keys = {
            "model.hf_model_name_or_path": self.model,
            "model.data.train_dir": self._write(self.examples),
            "model.data.val_share": 0,
            "model.optim.lr": LEARNING_RATE,
            "model.seed": seed,
            "trainer.limit_val_batches": 0,
        }
        # This stage, with no config chosen, has nothing but the schema's defaults.
        words = [f"++fine_tuning.{word}" for word in (*(f"{k}={v}" for k, v in keys.items()), *overrides)]
        return self._start(_launch("stages=[fine_tuning]", *words), "probe", "site")

    def trl(self, seed: int, like_ours: bool = False) -> Contestant:
        examples: Any = self.examples
        settings: dict[str, object] = {"use_cpu": True, "bf16": False, "num_train_epochs": 1}
        settings |= {"learning_rate": LEARNING_RATE, "seed": seed}
        if like_ours:
            examples = [Stream(examples, seed)[position][0] for position in range(len(examples))]
            settings |= {"train_sampling_strategy": "sequential", "activation_checkpointing": False}
            settings |= {"lr_scheduler_type": "cosine", "warmup_steps": 0.03}
        script = (
            ROOT / "benchmarks/plain_trl.py",
            self.model,
            self._write(examples),
            "output",
            json.dumps(settings),
        )
        return self._start(_direct("torchrun", *script), "probe", "site")

    def first_line(self, launcher: str) -> tuple[Seconds, Seconds]:
        script, starts = self.folder / "script/first_line.py", []
        launch = _launch(f"training_cfg.entry_script={script}", f"training_cfg.launcher={launcher}")
        for command in (launch, _direct(launcher, script)):
            with closing(self._start(command, "probe")) as contestant:
                contestant.finish()
                starts.append(contestant.start)
        return starts[0], starts[1]

    def race(self, seed: int, with_same_settings: bool) -> dict[str, Contestant]:
        entries: dict[str, Callable[[], Contestant]] = {
            OURS: lambda: self.ours(seed),
            TRL: lambda: self.trl(seed),
        }
        if with_same_settings:
            entries[OURS_PADDED] = lambda: self.ours(seed, "model.data.packing=false")
            entries[TRL_SAME] = lambda: self.trl(seed, like_ours=True)
        with ExitStack() as stack:
            field = {name: stack.enter_context(closing(enter())) for name, enter in entries.items()}
            for _ in range(self.steps):
                for contestant in field.values():
                    contestant.step()
            for contestant in field.values():
                contestant.finish()
        return field

    def tokens(self, pair: Mapping[str, str]) -> tuple[list[int], int]:
        """All of them, and how many are the prompt's."""
        prompt, whole = self.tokenizer([pair["prompt"], pair["prompt"] + pair["completion"]])["input_ids"]
        return [*whole, self.tokenizer.eos_token_id], len(prompt)

    def held_out_loss(self, folder: Path) -> float:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        losses = []
        for ids, prompt in map(self.tokens, self.held_out):
            logits = model(torch.tensor([ids])).logits[0, prompt - 1 : -1]
            losses.append(
                torch.nn.functional.cross_entropy(logits, torch.tensor(ids[prompt:]), reduction="none")
            )
        return float(torch.cat(losses).mean())

    def _write(self, examples: Sequence[Mapping[str, str]]) -> Path:
        path = self.folder / f"{next(self._numbers)}.jsonl"
        path.write_text("".join(json.dumps(example) + "\n" for example in examples))
        return path

    def _start(self, command: Sequence[str], *imported: str) -> Contestant:
        return Contestant(
            command, self.folder / str(next(self._numbers)), [self.folder / name for name in imported]
        )


def _pair(words: Sequence[str]) -> dict[str, str]:
    cut = len(words) // 4
    return {"prompt": " ".join(words[:cut]), "completion": " " + " ".join(words[cut:])}


def _launch(*overrides: str) -> list[str]:
    return [sys.executable, str(ROOT / "main.py"), "cluster=local", "max_restarts=0", *overrides]


def _direct(launcher: str, *script: object) -> list[str]:
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    return [sys.executable, *(torchrun.split() if launcher == "torchrun" else ()), *map(str, script)]


def _speed(runs: Sequence[Contestant], clock: str) -> float:
    return sum(run.tokens for run in runs) / float(sum(getattr(run.steps, clock) for run in runs))


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def print_speeds(races: Sequence[Mapping[str, Contestant]]) -> None:
    print(
        "| Useful tokens a second | Against | Ratio | The same in CPU time | Bar |\n| --- | --- | --- | --- | --- |"
    )
    for ours, theirs, bar in (
        (OURS_PADDED, TRL_SAME, 0.97),
        (OURS, TRL, 1.5),
        (OURS, TRL_SAME, 0),
        (OURS, OURS_PADDED, 0),
    ):
        shared = [race for race in races if ours in race and theirs in race]
        wall, cpu = (
            _speed([race[ours] for race in shared], clock) / _speed([race[theirs] for race in shared], clock)
            for clock in ("wall", "cpu")
        )
        verdict = f"{bar}: {_verdict(min(wall, cpu) >= bar)}" if bar else ""
        print(f"| {ours} | {theirs} | {wall:.2f} | {cpu:.2f} | {verdict} |")


def print_contestants(bench: Bench, races: Sequence[Mapping[str, Contestant]]) -> None:
    print("\n| Contestant | Useful tokens a second | A CPU second | Padding | Held-out loss, by seed |")
    print("| --- | --- | --- | --- | --- |")
    losses = {}
    for name in races[0]:
        runs = [race[name] for race in races if name in race]
        losses[name] = [bench.held_out_loss(run.output) for run in runs]
        padding = 1 - sum(run.tokens for run in runs) / sum(run.positions for run in runs)
        shown = ", ".join(f"{loss:.3f}" for loss in losses[name])
        print(
            f"| {name} | {_speed(runs, 'wall'):,.0f} | {_speed(runs, 'cpu'):,.0f} | {padding:.0%} | {shown} |"
        )
    gap = statistics.mean(losses[OURS]) / statistics.mean(losses[TRL]) - 1
    spread = max(max(losses[name]) / min(losses[name]) - 1 for name in (OURS, TRL))
    lengths = [len(bench.tokens(pair)[0]) for pair in bench.examples]
    print(
        f"\nWith defaults, our mean loss is {gap:+.2%} from TRL's (within {LOSS_TOLERANCE:.0%}: "
        f"{_verdict(abs(gap) <= LOSS_TOLERANCE)}); seeds differ by up to {spread:.2%}. "
        f"Before training it was {bench.held_out_loss(bench.model):.3f}. The {len(lengths)} examples have "
        f"{min(lengths)} to {max(lengths)} tokens, {statistics.mean(lengths):.0f} on average."
    )


def print_starts(starts: Mapping[str, Sequence[tuple[Seconds, Seconds]]]) -> None:
    print("\n| Seconds until | Ours | Directly | Added (range) | Added CPU time | Bar |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, pairs in starts.items():
        ours, direct = (statistics.median(pair[side].wall for pair in pairs) for side in (0, 1))
        added = [launched.wall - plain.wall for launched, plain in pairs]
        wall, cpu = (
            statistics.median(added),
            statistics.median(launched.cpu - plain.cpu for launched, plain in pairs),
        )
        print(
            f"| {name} | {ours:.2f} | {direct:.2f} | {wall:+.2f} ({min(added):+.2f} to {max(added):+.2f}) "
            f"| {cpu:+.2f} | 1 s: {_verdict(max(wall, cpu) < 1)} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=30, help="of each training")
    parser.add_argument("--seeds", type=int, default=3, help="of the race of defaults")
    parser.add_argument("--rounds", type=int, default=3, help="of each start of a user's script")
    options = parser.parse_args()
    if options.steps < 2 or min(options.seeds, options.rounds) < 1:
        parser.error("it takes at least two steps, one seed and one round")
    sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(Path(name), options.steps)
        starts = {
            f"a script's first line, under `{launcher}`": [
                bench.first_line(launcher) for _ in range(options.rounds)
            ]
            for launcher in ("python", "torchrun")
        }
        races = [bench.race(seed, with_same_settings=seed == 0) for seed in range(options.seeds)]
        starts["the first training step"] = [(race[OURS].start, race[TRL].start) for race in races]
        starts["the first training step"].append((races[0][OURS_PADDED].start, races[0][TRL_SAME].start))
        print_speeds(races)
        print_contestants(bench, races)
        print_starts(starts)


if __name__ == "__main__":
    main()
