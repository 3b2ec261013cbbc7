"""Fine-tunes, in full or with LoRA, through optimum-neuron's trainer."""

import math
import shutil
from dataclasses import replace
from typing import Any

import torch
import torch_xla.core.xla_model as xm
import transformers
from optimum.neuron import NeuronTrainer, NeuronTrainingArguments
from optimum.neuron.models.training import (
    NeuronModelForCausalLM,
    consolidate_model_parallel_checkpoints_to_unified_checkpoint,
)
from optimum.neuron.peft import get_peft_model
from peft import LoraConfig

from launcher.agent import records
from launcher.settings.training import PeftSettings, TrainingSettings
from launcher.workloads import heartbeats, models
from launcher.workloads.models import probe, rewriting
from launcher.workloads.neuron.callback import StageCallback, is_extracting, rank
from launcher.workloads.neuron.examples import FixedCollator, Remaining, tokenized
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training.data_order import Stream
from launcher.workloads.training.managed_trainer import require_arguments, shared_arguments
from launcher.workloads.training.new_tokens import name_stop_tokens
from launcher.workloads.training.starting_model import StartingModel

# Split layers are no `nn.Linear`, so PEFT's "all-linear" would find none.
_LINEAR_LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class SequentialTrainer(NeuronTrainer):
    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        """The examples are shuffled already, in an order that a resumed run can take up."""
        return torch.utils.data.SequentialSampler(train_dataset)

    def setup_training(self, *args: Any, **kwargs: Any) -> None:
        super().setup_training(*args, **kwargs)
        # The logged loss is a mean over the steps since this one.
        self.global_step_last_logged = self.state.global_step


def train(run: StageRun[TrainingSettings]) -> None:
    settings = run.settings.model
    start, data = tokenized(run)
    batch = settings.global_batch_size or 1
    steps = run.settings.trainer.max_steps or math.ceil(
        run.settings.trainer.max_epochs * len(data.train) / batch
    )
    arguments = _arguments(run, steps)  # joins the ranks
    callback = StageCallback(run)
    transformers.set_seed(settings.seed)
    model = NeuronModelForCausalLM.from_pretrained(
        start.source,
        arguments.trn_config,
        revision=start.revision or "main",
        dtype=torch.bfloat16,
        attn_implementation=settings.attn_implementation or "eager",
    )
    name_stop_tokens(model, data.tokenizer)
    if settings.peft.peft_type:
        if settings.activation_checkpointing:
            model.enable_input_require_grads()
        model = get_peft_model(model, _lora(settings.peft, start.revision))
    remaining = max(1, steps - callback.first_step) * batch
    trainer = SequentialTrainer(
        model=model,
        args=arguments,
        data_collator=FixedCollator(start, data),
        train_dataset=Remaining(Stream(data.train, settings.seed), callback.position, remaining),
        processing_class=data.tokenizer,
        callbacks=[callback],
    )
    trainer.train()
    if callback.is_pausing:
        run.mark_paused()
    elif not is_extracting():
        _publish(start, run, trainer.model, data.tokenizer)


def _arguments(run: StageRun[TrainingSettings], steps: int) -> Any:
    trainer, model = run.settings.trainer, run.settings.model
    ours = {
        "lr_scheduler_kwargs": {},
        **shared_arguments(run.settings, steps),
        "output_dir": str(run.folder / "trainer"),
        "bf16": True,
        "zero_1": True,
        "optimizer_save_master_weights_in_ckpt": True,
        "tensor_parallel_size": model.tensor_model_parallel_degree,
        "gradient_checkpointing": model.activation_checkpointing,
        "report_to": [] if is_extracting() else list(run.settings.exp_manager.loggers),
        "remove_unused_columns": False,
        "skip_cache_push": True,  # else the compiled graphs would be uploaded to the hub
    }
    require_arguments("trainer.args", trainer.args, NeuronTrainingArguments)
    return NeuronTrainingArguments(**(ours | trainer.args))


def _lora(settings: PeftSettings, revision: str | None) -> Any:
    ours = {
        "task_type": "CAUSAL_LM",
        "revision": revision,
        "r": settings.rank,
        "lora_alpha": settings.alpha or 2 * settings.rank,
        "lora_dropout": settings.dropout,
        "target_modules": list(settings.target_modules or _LINEAR_LAYERS),
    }
    require_arguments("model.peft.args", settings.args, LoraConfig)
    return LoraConfig(**(ours | settings.args))


def _publish(start: StartingModel, run: StageRun[TrainingSettings], model: Any, tokenizer: Any) -> None:
    """Joins the ranks' pieces into an ordinary model or adapter, in safetensors. All ranks must call it."""
    pieces = run.folder / f".pieces-{run.attempt}"
    model.save_pretrained(str(pieces), is_main_process=rank() == 0)
    xm.rendezvous("pieces saved")
    if rank() != 0:
        return
    run.require_newest_attempt()
    consolidate_model_parallel_checkpoints_to_unified_checkpoint(pieces, run.output_dir)
    tokenizer.save_pretrained(run.output_dir)
    for name in ("generation_config.json", "config.json", "adapter_default/adapter_config.json"):
        if (pieces / name).exists():
            shutil.copy(pieces / name, run.output_dir)
    models.share_per_umask(run.output_dir)
    shutil.rmtree(pieces)
    _write_provenance(start, run)


def _write_provenance(start: StartingModel, run: StageRun[TrainingSettings]) -> None:
    """Measures the written files on the CPU, since a forward pass of another shape would need a new compilation."""
    with heartbeats.while_computing(run):
        trained = rewriting.measured(models.load(run.output_dir.absolute()))
        before = probe.exact_outputs(models.load(str(start.source), **start.hub_options).model, trained.rows)
    change = probe.distance(trained.outputs, before)
    if not 0 < change < math.inf:
        raise WorkloadError(
            "training has changed nothing, or has diverged. Check model.optim.lr and its warm-up."
        )
    data = records.remarks(run.folder).get("data", {}).get("identity")
    replace(trained, base=start.base, change=change, data=data).write(run.output_dir)
