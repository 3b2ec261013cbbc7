"""Runs colocated PPO, in which each rank samples with the weights that it trains."""

from launcher.settings.rlhf import PpoSettings
from launcher.workloads.rlhf.feedback_data import load_prompts
from launcher.workloads.rlhf.policy import find_start
from launcher.workloads.rlhf.ppo.experience import ExperienceMaker
from launcher.workloads.rlhf.ppo.learner import Learner
from launcher.workloads.stage_run import StageRun
from launcher.workloads.training.session import Session


def train(run: StageRun[PpoSettings]) -> None:
    session = Session.start(run)
    start, tokenizer = find_start(session)
    prompts, _ = load_prompts(start, run.settings.ppo, holds_out=False)
    learner = Learner(start, tokenizer, len(prompts))
    maker = ExperienceMaker(start, learner.actor.model, tokenizer, prompts)
    learner.begin(lambda: prompts)
    for step in learner.schedule.steps:
        pieces = learner.schedule.pieces(step, session.world.rank, session.world.size)
        learner.step(step, maker.make([position for piece in pieces for position in piece], step - 1))
        if session.is_pausing:
            break
    maker.sampler.close()
    learner.finish()
