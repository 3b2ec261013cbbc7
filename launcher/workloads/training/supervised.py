"""Runs pre-training and supervised tuning of causal, sequence-to-sequence and masked models, and classifiers."""

from functools import partial

import transformers

from launcher.settings.training import LOW_RANK_METHODS, TrainingSettings
from launcher.workloads.data.languages import first_target_token
from launcher.workloads.models import Kind
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training.batches import Collator
from launcher.workloads.training.classification import Classification
from launcher.workloads.training.managed_trainer import trainer_arguments
from launcher.workloads.training.ordered_trainer import total_steps
from launcher.workloads.training.row_batches import OneRowCollator
from launcher.workloads.training.row_feed import feed_for, row_arguments
from launcher.workloads.training.row_trainer import RowTrainer
from launcher.workloads.training.session import Session
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.supervised_trainers import ClassifierTrainer, LanguageModelTrainer
from launcher.workloads.training.training_data import load_data


def train(run: StageRun[TrainingSettings]) -> None:
    session = Session.start(run)
    start = StartingModel.find(session)
    data, method = load_data(start), run.settings.model.peft.peft_type
    is_split = run.settings.model.context_parallel_degree > 1
    if is_split and (data.labels or start.kind is not Kind.CAUSAL):
        raise WorkloadError("model.context_parallel_degree is for causal language models. Set it to 1.")
    tokenizer, feed = data.tokenizer, feed_for(session, data, start.kind)
    own = row_arguments(session, feed) if feed else {"max_steps": total_steps(session, len(data.train))}
    arguments = trainer_arguments(session, validates=data.validation is not None, **own)
    parts = {"session": session, "args": arguments, "processing_class": tokenizer}
    parts |= {"train_dataset": data.train, "eval_dataset": data.validation}
    if data.labels:
        if method and method not in LOW_RANK_METHODS:
            raise WorkloadError(
                f"the data has labels, and {method} trains no classifier. Use lora or full tuning."
            )
        session.world.print(f"training a classifier: {data.labels}")
        data.labels.describe(start.config, tokenizer)
        model = start.build(tokenizer, transformers.AutoModelForSequenceClassification, "SEQ_CLS")
        collator = Classification(data.labels, tokenizer.pad_token_id, start.widths)
        ClassifierTrainer(model=model, collator=collator, **parts).train_to_end()
        return
    model = start.build(tokenizer)
    if (first := first_target_token(tokenizer)) is not None:
        model.generation_config.forced_bos_token_id = first
    batches = (OneRowCollator if is_split else Collator)(tokenizer, start.kind, widths=start.widths)
    trainer = partial(RowTrainer, feed=feed) if feed else LanguageModelTrainer
    trainer(model=model, collator=batches, width=data.width, **parts).train_to_end()
