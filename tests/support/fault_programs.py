"""The programs that the fault campaign strikes: each of our trainers on a tiny Llama, and a script with no torch."""

from dataclasses import dataclass
from pathlib import Path

from launcher import api
from tests.support.driver import Driver
from tests.support.faults import CHECKPOINT_EVERY, digest

SCRIPT = Path(__file__).with_name("bare_training") / "train.py"
_TUNED = {"model.hf_model_name_or_path": "{models}/policy"}
_UNVALIDATED = {"trainer.limit_val_batches": 0}
_TRAINERS = {
    "supervised": ("training", {**_UNVALIDATED, "model.config_overrides.attention_dropout": 0.1}),
    "lora": (
        "training",
        {
            **_TUNED,
            **_UNVALIDATED,
            "model.data.train_dir": "builtin:python_reference_completions",
            "model.optim.lr": 2e-3,
            "model.peft.peft_type": "lora",
            "model.peft.dropout": 0.1,
        },
    ),
    "dpo": ("dpo", {**_TUNED, **_UNVALIDATED}),
    "grpo": (
        "grpo",
        {
            **_TUNED,
            **_UNVALIDATED,
            "model.train_batch_size": 8,
            "grpo.max_new_tokens": 6,
            "grpo.pattern": "the",
        },
    ),
    "ppo": (
        "rlhf_ppo",
        {
            **_TUNED,
            "ppo.reward_model.hf_model_name_or_path": "{models}/reward",
            "ppo.rollout_size": 8,
            "ppo.epochs": 1,
            "ppo.max_new_tokens": 6,
        },
    ),
}
"""Each has its stage, and its settings within that."""
TRAINERS = tuple(_TRAINERS)


@dataclass(frozen=True)
class Program:
    name: str
    """One of `TRAINERS`, or `script`."""
    steps: int
    nodes: int = 1
    devices: int = 1
    """More than one are started by torchrun, and shard the model."""

    @property
    def ranks(self):
        return self.nodes * self.devices

    @property
    def is_real(self):
        return self.name in _TRAINERS

    @property
    def stage(self):
        return _TRAINERS[self.name][0] if self.is_real else "training"

    def overrides(self, models):
        """`models` is what `make_models` made, as the job sees it."""
        if not self.is_real:
            return [
                *(f"training_cfg.entry_script={SCRIPT}", "training_cfg.launcher=python"),
                f"training_cfg.script_args=[{self.steps},{CHECKPOINT_EVERY}]",
                f"training_cfg.run.nodes={self.nodes}",
            ]
        settings = {
            "trainer.deterministic": "true",
            "trainer.max_steps": self.steps,
            "trainer.num_nodes": self.nodes,
            "trainer.devices": self.devices,
            "trainer.log_every_n_steps": 1,
            "model.train_batch_size": 4,
            "exp_manager.checkpoint_callback_params.every_n_train_steps": CHECKPOINT_EVERY,
            **({"model.strategy": "fsdp"} if self.devices > 1 else {"launcher": "python"}),
            **_TRAINERS[self.name][1],
        }
        key = "recipes" if self.stage == "training" else self.stage
        chosen = ["recipes=tiny/pretrain"] if key == "recipes" else [f"stages=[{key}]", f"{key}=tiny/default"]
        own = (f"{key}.{name}={value}".format(models=models) for name, value in settings.items())
        return [*chosen, *own, "instance_type=cpu", "env_vars.OMP_NUM_THREADS=1"]

    def undisturbed(self, models, folder):
        """Returns the digest of the weights of a local run that nothing paces and nothing strikes."""
        run = api.launch(*self.overrides(models), f"base_results_dir={folder}", "max_restarts=0")
        (stage,) = api.wait(run).stages
        assert stage.state == "succeeded", stage.reason
        return digest(run.folder / self.stage / "output")


def make_models(folder):
    """Trains the policy that the trainers tune, and PPO's reward model."""
    from tests.support.rlhf_runs import run_stage
    from tests.support.training_runs import train

    policy = train(folder / "made/policy", {}).output.rename(folder / "policy")
    reward = run_stage(Driver(folder / "made"), "rlhf_rm", policy, {"trainer.max_steps": 40})
    reward.output.rename(folder / "reward")
    return folder
