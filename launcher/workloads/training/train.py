"""Pre-training or tuning, from the stage's settings to its output."""

from launcher.settings.training import TrainingSettings
from launcher.workloads.data.languages import first_target_token
from launcher.workloads.stage_run import StageRun
from launcher.workloads.training.batches import Batcher
from launcher.workloads.training.managed_trainer import trainer_arguments
from launcher.workloads.training.ordered_trainer import total_steps
from launcher.workloads.training.session import Session
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.supervised import SupervisedTrainer
from launcher.workloads.training.training_data import load_data


def train(run: StageRun[TrainingSettings]) -> None:
    session = Session.start(run)
    start = StartingModel.find(session)
    data = load_data(start)
    steps = total_steps(session, len(data.train))
    arguments = trainer_arguments(session, validates=data.validation is not None, max_steps=steps)
    model = start.build(data.tokenizer)
    if (first := first_target_token(data.tokenizer)) is not None:
        model.generation_config.forced_bos_token_id = first
    SupervisedTrainer(
        session=session,
        args=arguments,
        model=model,
        processing_class=data.tokenizer,
        train_dataset=data.train,
        eval_dataset=data.validation,
        batcher=Batcher(data.tokenizer, start.kind),
    ).train_to_end()
