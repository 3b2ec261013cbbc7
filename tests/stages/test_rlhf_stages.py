"""How the RLHF stages are planned, and what they refuse."""

import pytest

from launcher.settings.rlhf import PpoSettings
from launcher.workloads.rlhf.ppo.rollouts import Schedule

PIPELINE = ("pipeline=tiny_rlhf", "cluster=slurm")
DETACHED = (*PIPELINE, "rlhf_ppo.mode=detached")
GRPO = ("stages=[training,grpo]", "grpo=tiny/default")


def sources(job):
    return {taken.name: taken.stage for taken in job.inputs}


def test_ppo_takes_its_policy_and_reward_model_from_earlier_stages(launcher):
    _, _, ppo, evaluation = launcher.plan(*PIPELINE).jobs
    assert sources(ppo) == {"model": "training", "reward_model": "rlhf_rm"}
    assert sources(evaluation) == {"model": "rlhf_ppo"}
    assert ppo.command[0] == "torchrun"


def test_the_real_examples_plan_on_gpus(launcher):
    stages = ("rlhf_rm", "rlhf_ppo", "dpo", "grpo")
    choices = (f"{stage}=smollm2/135m" for stage in stages)
    plan = launcher.plan(f"stages=[{','.join(stages)}]", *choices, "cluster=slurm", "instance_type=h100x8")
    assert [job.processes_per_node for job in plan.jobs] == [8] * 4
    assert list(map(sources, plan.jobs)) == [
        {},
        {"reward_model": "rlhf_rm"},
        {"model": "rlhf_ppo"},
        {"model": "dpo"},
    ]
    schedule = Schedule.of(PpoSettings.model_validate(plan.jobs[1].config), 99, 0, 0)
    assert (schedule.rollout_size, schedule.total_steps) == (64, 157)


def test_detached_ppo_asks_for_a_gpu_for_each_actor_and_keeps_every_maker_busy(launcher):
    actors = ("rlhf_ppo.ppo.num_makers=4", "rlhf_ppo.ppo.num_trainers=2", "rlhf_ppo.trainer.num_nodes=2")
    job = launcher.plan(*DETACHED, *actors, "instance_type=h100x8").jobs[2]
    assert (job.nodes, job.devices_per_node, "ray" in job.packages) == (2, 3, True)
    assert (job.config["model"]["global_batch_size"], job.config["ppo"]["generation_batch_size"]) == (32, 8)


def test_the_users_reward_function_travels_with_the_run(launcher):
    launcher.write("mine/rewards.py", "def score(**_): ...")
    run = launcher.dry_run(*GRPO, "grpo.grpo.rewards=[function]", "grpo.grpo.function=mine/rewards.py:score")
    assert (run / "grpo/code/rewards.py").read_text() == "def score(**_): ..."


@pytest.mark.parametrize(
    ("overrides", "messages"),
    [
        (("stages=[training,rlhf_ppo]", "rlhf_ppo=tiny/default"), ["rlhf_ppo needs a reward model"]),
        (
            (
                *PIPELINE,
                *(
                    "rlhf_ppo.model.strategy=zero2",
                    "rlhf_ppo.ppo.rollout_size=40",
                    "rlhf_ppo.ppo.num_makers=2",
                ),
                *("rlhf_ppo.model.max_context_width=12", "rlhf_rm.model.peft.peft_type=ia3"),
                "rlhf_ppo.exp_manager.create_wandb_logger=true",
            ),
            [
                "Use ddp, fsdp.",
                "Use 32 or 48",
                "rlhf_ppo.mode=detached",
                "no room for a prompt",
                "Use null, lora",
                "only to metrics.jsonl",
            ],
        ),
        ((*DETACHED, "instance_type=g5.xlarge"), ["need 2 GPUs", "Use 2 nodes"]),
        (
            (*DETACHED, "rlhf_ppo.trainer.num_nodes=3", "rlhf_ppo.trainer.devices=2"),
            ["node idle", "number of actors"],
        ),
        (
            (
                *GRPO,
                "grpo.grpo.num_generations=5",
                "grpo.grpo.reward_weights=[1,2]",
                "grpo.grpo.function=no.py:f",
            ),
            ["Use 4 or 8", "one for each of pattern", "Add function to grpo.rewards", "there is no file"],
        ),
        (
            (*GRPO, "grpo.model.strategy=zero3", "grpo.trainer.args.beta=1"),
            ["GRPO cannot use it", "grpo.kl_coef"],
        ),
        (
            (*GRPO, "grpo.grpo.pattern='(a'", "grpo.grpo.function=f"),
            ["not a regular expression", "rewards.py:"],
        ),
    ],
)
def test_what_cannot_run_is_refused_with_a_cure(launcher, overrides, messages):
    refusal = launcher.refused(*overrides)
    assert [message for message in messages if message not in refusal] == []
