"""Runs a stage's attempts in forked processes under the agent's own ledger, with faults that need healing."""

import json
import random
from functools import partial
from unittest import mock

from launcher.agent import contract, healing
from launcher.agent.events import read_events
from launcher.agent.failure import explain
from launcher.agent.ledger import Ledger
from launcher.workloads.training.data_order import shuffled
from tests.support.finished_models import write_lines, write_model
from tests.support.rlhf_runs import tiny_stage
from tests.support.training_runs import CHECKPOINTS, Trained, attempt

MARK = "~~~"
"""Under `not_finite_at_the_mark`, a record with this text gives NaN."""
SEED = 42

_WORDS = (
    ("the class", "a method", "the object", "a function", "the module", "a name"),
    ("returns", "defines", "takes", "calls", "binds"),
    ("a value", "the list", "a string", "the type", "a number", "the loop", "an item"),
)


def sentences(count, seed=0):
    """Numbered records of uneven length, with the columns of every kind of stage."""
    draw = random.Random(seed)

    def sentence():
        return " and ".join(" ".join(map(draw.choice, _WORDS)) for _ in range(draw.choice((1, 1, 2))))

    return [
        {"prompt": f"{draw.choice(_WORDS[0])} {n}:", "good": sentence(), "bad": sentence()}
        for n in range(count)
    ]


def as_records(kind, rows):
    forms = {
        "completion": lambda row: {"prompt": row["prompt"], "completion": f" {row['good']}"},
        "label": lambda row: {"text": f"{row['prompt']} {row['good']}", "label": int("class" in row["good"])},
        "pair": lambda row: {
            "prompt": row["prompt"],
            "chosen": f" {row['good']}",
            "rejected": f" no {row['bad']}",
        },
        "prompt": lambda row: {"prompt": row["prompt"]},
    }
    return list(map(forms[kind], rows))


def numbers_at(positions, count):
    """The numbers of the records that training reads at these positions of its first epoch."""
    return sorted(shuffled(position, count, f"{SEED}/0") + 1 for position in positions)


def poisoned(rows, numbers):
    draw = random.Random(1)
    for number in numbers:
        rows[number - 1] = rows[number - 1] | {"good": "".join(draw.choices("QXZJKVW#@%&0123456789", k=24))}
    return rows


def marked(rows, numbers):
    for number in numbers:
        rows[number - 1] = rows[number - 1] | {"prompt": f"{MARK} {number}:"}
    return rows


class Stages:
    """Plans tiny stages of every kind on one small model, as the launcher does."""

    def __init__(self, launcher):
        import transformers

        self.launcher, shape = launcher, {"initializer_range": 0.1, "max_position_embeddings": 256}
        self.base = write_model(launcher.folder / "base", **shape)
        self.reward = write_model(launcher.folder / "reward", **shape)
        scorer = transformers.AutoModelForSequenceClassification.from_pretrained(self.reward, num_labels=1)
        scorer.save_pretrained(self.reward)

    def overrides(self, folder, kind, rows, settings):
        shape = {
            "classifier": "label",
            "rlhf_rm": "pair",
            "dpo": "pair",
            "grpo": "prompt",
            "rlhf_ppo": "prompt",
        }
        folder.mkdir(parents=True, exist_ok=True)
        own = {
            "model.data.train_dir": write_lines(
                folder / "train.jsonl", as_records(shape.get(kind, "completion"), rows)
            ),
            "model.data.val_share": 0,
            "model.max_context_width": 64,
            "model.train_batch_size": 4,
            "trainer.log_every_n_steps": 1,
            f"{CHECKPOINTS}.every_n_train_steps": 2,
        }
        if kind not in ("grpo", "rlhf_ppo"):
            held_out = as_records(shape.get(kind, "completion"), sentences(len(rows) + 200, seed=9)[-200:])
            own["model.data.val_dir"] = write_lines(folder / "held_out.jsonl", held_out)
        own |= {
            "grpo": {"grpo.pattern": "e", "grpo.num_generations": 2},
            "rlhf_ppo": {"ppo.reward_model.hf_model_name_or_path": self.reward, "ppo.rollout_size": "null"},
        }.get(kind, {})
        own |= settings
        if "model.tokens_per_step" in own:
            del own["model.train_batch_size"]
        if kind in ("training", "classifier"):
            own = {"model.hf_model_name_or_path": self.base, **own}
            return [
                "recipes=tiny/pretrain",
                *(f"recipes.{k}={v}" for k, v in own.items()),
                "instance_type=cpu",
            ]
        return [*tiny_stage(kind, self.base, own), "instance_type=cpu"]

    def run(self, folder, kind, rows, settings, fault=None, **options):
        (job,) = self.launcher.plan(*self.overrides(folder, kind, rows, settings)).jobs
        method = None if kind in ("training", "classifier") else job.command[-1]
        return to_the_end(folder / "stage", job.config, partial(_work, method, fault), **options)


def _work(method, fault):
    if fault:
        fault()
    if method:
        from launcher.workloads.rlhf.__main__ import main

        return main(method)
    from launcher.settings.training import TrainingSettings
    from launcher.workloads.stage_run import run_workload
    from launcher.workloads.training.__main__ import main

    return run_workload(TrainingSettings, main)


class Healed(Trained):
    @property
    def attempts(self):
        return json.loads((self.folder / "status.json").read_text())["attempts"]

    @property
    def events(self):
        return read_events(self.folder)

    @property
    def data(self):
        return json.loads((self.folder / "data.json").read_text())

    @property
    def skipped(self):
        """The numbers of the records that the rollbacks have named."""
        rollbacks = json.loads((self.folder / "rollbacks.json").read_text())["rollbacks"]
        return sorted(
            number for one in rollbacks for numbers in one["records"].values() for number in numbers
        )

    def curve(self, name):
        """A figure by step, as the report draws it."""
        from launcher.report.curves import read_curves

        return dict(read_curves(self.folder / "metrics.jsonl", 10**6).by_name[name].points)


def to_the_end(folder, config, workload, **options):
    """Starts attempts for as long as an agent with max_restarts=0 would, or until one pauses."""
    folder.mkdir(parents=True, exist_ok=True)
    ledger = Ledger(folder, 0)
    ledger.open()
    while True:
        env = {contract.ATTEMPT: ledger.begin_attempt(), **healing.variables(ledger.attempts)}
        run = attempt(folder, config, workload, env=env, fails=mock.ANY, **options)
        outcome = "failed" if run.failed else "interrupted" if run.paused else "succeeded"
        ledger.end_attempt(outcome, explain(run.log.splitlines(), 1).reason if run.failed else "", run.paused)
        if not run.failed or ledger.reason_to_give_up():
            ledger.note_reason(outcome)
            return Healed(folder, run.log, run.failed)


def out_of_memory(fits, from_step=3):
    """Stands in for the last rank's GPU, which holds a micro-batch of `fits`; at 0, one of 1 with recomputation."""
    import torch

    from launcher.workloads.training.session import Session

    begin_training, begin_step, needs = Session.begin_training, Session.begin_step, []

    def measure(session, model, micro_batch, *rest):
        needs.append(micro_batch - (session.run.settings.model.activation_checkpointing is True))
        begin_training(session, model, micro_batch, *rest)

    def allocate(session, step):
        if step >= from_step and needs[0] > fits and session.world.rank == session.world.size - 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        begin_step(session, step)

    Session.begin_training, Session.begin_step = measure, allocate


def not_finite_at_the_mark():
    import torch

    from tests.support.finished_models import tokenizer

    mark = torch.tensor(tokenizer()(MARK, add_special_tokens=False)["input_ids"])

    def spoil(module, inputs, output):
        if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
            is_marked = (inputs[0].flatten().unfold(0, len(mark), 1) == mark).all(1).any()
            return output * torch.nan if is_marked else output
        return None

    torch.nn.modules.module.register_module_forward_hook(spoil)
