"""Puts a transformers or TRL trainer under a Session: derive from ManagedTrainer too, and call `train_to_end`."""

import dataclasses
import importlib.util
import itertools
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from launcher.settings.training import TrainingSettings
from launcher.workloads import transformers_internals
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.data_order import Cursor
from launcher.workloads.training.divergence import Namer
from launcher.workloads.training.model_checks import DivergedError
from launcher.workloads.training.selection import LOSS, Selection, default_interval
from launcher.workloads.training.session import Session
from validations.errors import suggest

_NEVER = 2**62


class _NoStepLeft(Exception):
    """Leaves Trainer's loop before its first step. Trainer looks for a wish to stop only after a step."""


def shared_arguments(settings: TrainingSettings, max_steps: int) -> dict[str, Any]:
    """Returns the arguments that transformers' trainer and optimum-neuron's spell alike."""
    trainer, model, optim = settings.trainer, settings.model, settings.model.optim
    arguments = {
        "seed": model.seed,
        "max_steps": max_steps,
        "per_device_train_batch_size": model.train_batch_size,
        "gradient_accumulation_steps": trainer.accumulate_grad_batches or 1,
        "max_grad_norm": trainer.gradient_clip_val,
        "learning_rate": optim.lr,
        "weight_decay": optim.weight_decay,
        "adam_beta1": optim.betas[0],
        "adam_beta2": optim.betas[1],
        "lr_scheduler_type": "cosine_with_min_lr" if optim.sched.min_lr else optim.sched.name,
        "warmup_steps": optim.sched.warmup_in(max_steps),
        "logging_steps": trainer.log_every_n_steps,
        "logging_first_step": True,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    if optim.sched.min_lr:
        arguments["lr_scheduler_kwargs"] = {"min_lr": optim.sched.min_lr}
    return arguments


def trainer_arguments(
    session: Session, kind: Any = TrainingArguments, *, validates: bool, max_steps: int, **own: Any
) -> Any:
    """Returns the recipe as `kind`, such as a TRL config. Call it first: ZeRO-3 splits a model as it loads."""
    settings: TrainingSettings = session.run.settings
    trainer, model, optim = settings.trainer, settings.model, settings.model.optim
    interval = trainer.val_check_interval or (default_interval(max_steps) if session.selection else _NEVER)
    arguments = shared_arguments(settings, max_steps) | {
        "output_dir": str(session.run.checkpoint_dir),
        "run_name": "-".join(session.run.folder.parts[-2:]),
        "use_cpu": session.world.device.type == "cpu",
        "bf16": session.strategy.precision == "bf16",
        "fp16": session.strategy.precision == "fp16",
        "num_train_epochs": trainer.max_epochs,
        "per_device_eval_batch_size": model.val_batch_size or model.train_batch_size,
        "activation_checkpointing": model.activation_checkpointing is True,
        "logging_nan_inf_filter": False,
        "eval_strategy": "steps" if validates else "no",
        "eval_steps": interval,
        "eval_on_start": validates and _validates_first(session, interval, max_steps),
        "report_to": _loggers(session),
        "dataloader_pin_memory": session.world.device.type == "cuda",
        "ddp_timeout": trainer.process_group_timeout,
        # Without it DDP regroups the gradients after each start, and sums them in another order.
        "ddp_find_unused_parameters": True if trainer.deterministic else None,
    }
    if optim.name != "adamw":
        arguments["optim"] = optim.name
    require_arguments("trainer.args", trainer.args, kind)
    try:
        made = kind(**(arguments | session.strategy.trainer_arguments() | own | trainer.args))
    except ValueError as error:
        raise WorkloadError(
            f"transformers refuses the settings of trainer or model.optim: {error}"
        ) from error
    transformers_internals.use_one_gpu(made)
    return made


def _validates_first(session: Session, interval: int, max_steps: int) -> bool:
    """Returns whether to validate before the first step, which makes up for a validation that a pause put off."""
    if session.resume_from is None or session.selection is None:
        return session.resume_from is None
    step, validated = session.first_step, session.selection.progress.step
    return validated != step and (validated is None or step % interval == 0 or step >= max_steps)


def require_arguments(key: str, arguments: Mapping[str, Any], kind: Any) -> None:
    known = [field.name for field in dataclasses.fields(kind) if field.init]
    if unknown := [name for name in arguments if name not in known]:
        raise WorkloadError(
            f"{key}.{unknown[0]}: {kind.__name__} has no such field. {suggest(unknown[0], known)}"
        )


def _loggers(session: Session) -> list[str]:
    names, folder = session.run.settings.exp_manager.loggers, session.run.folder
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise WorkloadError(
            f"exp_manager.create_{missing[0]}_logger needs a package: pip install {missing[0]}"
        )
    os.environ.setdefault("TENSORBOARD_LOGGING_DIR", str(folder / "tensorboard"))
    # Later attempts go on with the same run.
    os.environ.setdefault("WANDB_RUN_ID", "-".join(folder.parts[-2:])[-60:])
    os.environ.setdefault("WANDB_RESUME", "allow")
    os.environ.setdefault("WANDB_DIR", str(folder))
    return list(names)


class ManagedTrainer(transformers_internals.ExternallyManaged, Trainer):
    """Keeps Trainer's loop, while the session takes over sharding, checkpoints, stopping, metrics and output."""

    control: Any
    cursor = Cursor()
    """Says where the data stands after the newest step. A trainer that keeps it, and has a `namer`, can roll back."""
    batch_unit = "example"
    may_end_short = False
    """Says whether the last step may have fewer examples than the others."""

    def __init__(self, *args: Any, session: Session, **kwargs: Any) -> None:
        self.session = session
        super().__init__(*args, is_sharded=session.strategy.owns_gradients, **kwargs)
        self.remove_callback(PrinterCallback)
        self._callback = _SessionCallback(session, self._begin, self.after_step)
        self.add_callback(self._callback)

    def train_to_end(self) -> None:
        """Resumes if there is a checkpoint, trains until done or asked to stop, then publishes or pauses."""
        session = self.session
        if session.selection:
            session.selection.begin(self._validation_examples(), self.args.eval_steps)
        try:
            self.train(resume_from_checkpoint=str(session.resume_from) if session.resume_from else None)
        except _NoStepLeft:
            self.control = self.callback_handler.on_train_end(self.args, self.state, self.control)
        if session.selection and not session.is_pausing:
            self._publish_selected(session.selection)
            return
        is_idle = self.state.global_step == session.first_step and not session.is_pausing
        if is_idle and self.eval_dataset is not None:
            self.evaluate()
        self._finish()

    def before_publishing(self, step: int) -> None:
        """Is called on all ranks once the model has the weights to publish, which are those of `step`."""

    def _finish(self) -> None:
        if not self.session.is_pausing:
            self.before_publishing(self.session.weights_step)
        self.session.finish(self.model, self.processing_class)

    def _validation_examples(self) -> int:
        limit = self.session.run.settings.trainer.limit_val_batches
        count = 0 if self.eval_dataset is None else len(self.eval_dataset)
        model = self.session.run.planned.model
        each_batch = (model.val_batch_size or model.train_batch_size) * self.session.strategy.data_parallel
        return int(min(count, limit * each_batch)) if limit else count

    def after_validation(self) -> None:
        """Follows the loss, and takes the checkpoint that is due, which then holds what this validation showed."""
        session, selection, step = self.session, self.session.selection, self.state.global_step
        if selection is None:
            return
        if self._callback.validated_step == step:
            selection.note(step, self._callback.figures[LOSS], lambda: session.checks.has_changed(self.model))
        else:
            # A warning broke it off. Pausing at this very step lets the next attempt make up for it.
            session.is_pausing = True
        ends = session.is_pausing or selection.is_out_of_patience
        is_wanted = ends or self._callback.is_save_put_off or session.best_step == step
        if is_wanted and not session.has_saved(step):
            self._take_checkpoint()
        if ends and step == session.first_step:
            raise _NoStepLeft
        self.control.should_training_stop |= ends

    def _publish_selected(self, selection: Selection) -> None:
        session, last, total = self.session, self.state.global_step, self.state.max_steps
        if session.restore_best(self.model) or last < total or self._callback.validated_step != last:
            # A trainer writes its results in the last step's validation, and they must be the published model's.
            # No logger hears of it, since it would put these figures at the last step.
            self.state.max_steps, self._callback.is_quiet = last, True
            self.callback_handler.callbacks = [self._callback]
            self.evaluate()
        self._finish()
        if session.world.rank == 0:
            selection.report(last, total, self._callback.figures)

    def loop_state(self) -> dict[str, Any]:
        """Returns the state to checkpoint, which a resumed attempt finds in `session.saved["loop"]`."""
        scaler = self.accelerator.scaler
        return {"scaler": scaler.state_dict()} if scaler else {}

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        if args.ddp_find_unused_parameters is None:
            # Searching costs every step, and only dropped layers, or those that attend to images, go unused.
            config = self.model.config
            drops_layers = any(value for name, value in vars(config).items() if name.endswith("layerdrop"))
            args.ddp_find_unused_parameters = drops_layers or "vision_config" in config.sub_configs
        if self.session.strategy.owns_gradients:
            # Putting the reduction off until the last batch would keep whole gradients on every rank.
            given = args.accelerator_config.gradient_accumulation_kwargs or {}
            args.accelerator_config.gradient_accumulation_kwargs = given | {"sync_each_batch": True}
        super().create_accelerator_and_postprocess()

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        return super().get_batch_samples(iter(self.draw(epoch_iterator, num_batches)), num_batches, device)

    def draw(self, loader: Any, count: int) -> list[Any]:
        """Returns a step's batches, and notes how long they took."""
        began, batches = time.perf_counter(), list(itertools.islice(loader, count))
        self.session.meter.add("data_wait", began)
        return batches

    @property
    def namer(self) -> Namer | None:
        return None

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        self._callback.losses.append(loss)
        return loss

    def after_step(self, step: int, loss: torch.Tensor) -> None:
        """Is called on all ranks after each update, with this rank's loss, which is still on its device."""
        self.session.guard.note(step, self.cursor, loss)

    def _begin(self) -> None:
        self.before_first_step()
        self.session.guard.begin(
            self.state.max_steps,
            self.cursor,
            self.namer,
            scales_loss=self.args.fp16,
            ends_short=self.may_end_short,
        )
        self.session.begin_training(self.model, self.args.per_device_train_batch_size, self.batch_unit)
        self.speed_up()

    def speed_up(self) -> None:
        """Is called on all ranks when the model and the form of its batches are final, before any validation."""

    def before_first_step(self) -> None:
        """Checks the wrapped model, and restores any checkpoint into it and its optimiser."""
        session = self.session
        session.strategy.verify(self.model, self.model_wrapped)
        session.disk_space.before_first_step(self.model, self.state.max_steps)
        session.restore(self.model, self.optimizer, self.lr_scheduler)
        if self.accelerator.scaler and (scaler := session.saved.get("loop", {}).get("scaler")):
            self.accelerator.scaler.load_state_dict(scaler)
        self.state.compute_steps(self.args, self.state.max_steps)
        session.strategy.announce()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Logs, and takes a checkpoint that is due. Trainer would first validate, which can take long."""
        super().log(logs, start_time)
        if self.control.should_save:
            self._take_checkpoint()

    def _take_checkpoint(self) -> None:
        # The history is in metrics.jsonl, and nodes that share no disk must write the same bytes.
        state = dataclasses.replace(
            self.state,
            log_history=[],
            is_local_process_zero=True,
            is_world_process_zero=True,
            stateful_callbacks=None,
        )
        self.session.save(
            state.global_step,
            self.model,
            self.processing_class,
            self.optimizer,
            self.lr_scheduler,
            self.loop_state(),
            lambda folder: state.save_to_json(folder / TRAINER_STATE_NAME),
        )
        self.control = self.callback_handler.on_save(self.args, self.state, self.control)


class _SessionCallback(TrainerCallback):
    def __init__(
        self,
        session: Session,
        before_first_step: Callable[[], None],
        after_step: Callable[[int, torch.Tensor], None],
    ) -> None:
        self.session, self._before_first_step, self._after_step = session, before_first_step, after_step
        self.losses: list[torch.Tensor] = []
        """Holds the parts of this step's loss."""
        self.is_save_put_off = False
        self.is_quiet = False
        self.validated_step: int | None = None
        self.figures: dict[str, float] = {}
        """These are from the newest validation."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._before_first_step()
        if self.session.selection and self.session.selection.is_out_of_patience:
            raise _NoStepLeft

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.losses.clear()
        self.session.begin_step(state.global_step + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._after_step(state.global_step, torch.stack(self.losses).sum())
        control.should_save = self.session.end_step(state.global_step, state.max_steps)
        control.should_training_stop |= self.session.is_pausing
        control.should_evaluate &= not self.session.is_pausing
        # The checkpoint is taken after logging, which looks at the gradient's norm.
        control.should_log |= control.should_save or control.should_training_stop
        # A checkpoint waits for this step's validation, to hold its outcome. At the end, saving the work comes first.
        waits = bool(self.session.selection) and control.should_evaluate and not control.should_training_stop
        self.is_save_put_off = waits and control.should_save
        control.should_save &= not waits
        control.should_log |= waits

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_evaluate &= not self.session.is_pausing

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.session.run.heartbeat()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "train_runtime" in logs and "loss" not in logs:
            return
        figures = {name: value for name, value in logs.items() if isinstance(value, int | float)}
        if LOSS in figures:
            self.validated_step, self.figures = state.global_step, figures
        if not self.is_quiet:
            self.session.log(state.global_step, **figures, total_steps=state.max_steps)
        with self.session.guard.blaming(state.global_step):
            # Under fp16 an overflowing gradient is routine: the step is skipped and the loss scale lowered.
            if not (args.fp16 or math.isfinite(figures.get("grad_norm", 0))):
                raise DivergedError(f"the gradient is not finite at step {state.global_step}")
