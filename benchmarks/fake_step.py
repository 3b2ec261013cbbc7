"""Lets the workload's own trainer take a step on fake tensors, as one rank of a fake process group."""

import copy
import gc
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from launcher.stages.training.stage import Training


def peak_bytes(stage: Training) -> int:
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    gc.collect()
    gc.freeze()  # else the collector would walk all of transformers again and again
    with (
        tempfile.TemporaryDirectory() as folder,
        process_group(stage.layout.processes),
        # `Module.to` swaps fake tensors, which their own bookkeeping forbids.
        mock.patch("torch.utils.swap_tensors", lambda old, new: setattr(old, "data", new.data)),
        _without_values(stage),
    ):
        fake = fake_mode()
        trainer, models = _trainer(stage, Path(folder), fake)
        with fake:
            model, optimizer = trainer.model_wrapped, trainer.optimizer.optimizer
            batch = _batch(stage, trainer.collator.kind if hasattr(trainer, "collator") else "causal")
            # As after an earlier step, or between the passes of one.
            trainer._is_at_start = False
            for value in (value for value in model.parameters() if value.requires_grad):
                value.grad = torch.zeros_like(value)
            optimizer.step()
            if trainer.args.gradient_accumulation_steps == 1:
                optimizer.zero_grad()
            with memory_tracker(*models, optimizer) as tracker:
                if stage.layout.processes > 1 and not trainer.session.strategy.owns_gradients:
                    # accelerate would do this, had it started the process group. The buckets are made here.
                    model = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
                    model.register_comm_hook(None, noop_hook)
                trainer.training_step(model, batch, num_items_in_batch=1)
                tracker._in_update = True
                # The experts lie on a mesh of their own, and one call cannot span two.
                meshes = {value: getattr(value, "device_mesh", None) for value in model.parameters()}
                for mesh in set(meshes.values()):
                    torch.nn.utils.clip_grad_norm_([value for value in meshes if meshes[value] == mesh], 1.0)
                optimizer.step()
    return int(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"])


@contextmanager
def _without_values(stage: Training) -> Iterator[None]:
    """Replaces what would read a tensor's values, or needs a real one, with something of the same sizes."""
    from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
    from torch.distributed.device_mesh import DeviceMesh

    from launcher.workloads.training import attention_kernels

    load = stage.load(stage.model_config.read())
    with ExitStack() as stack:
        # FSDP joins its mesh to that of the experts.
        stack.enter_context(
            mock.patch.object(DeviceMesh, "__init__", unset_fake_temporarily()(DeviceMesh.__init__))
        )
        stack.enter_context(
            mock.patch.object(attention_kernels, "_in_a_loop", attention_kernels.in_one_kernel)
        )
        if (degree := load.expert_degree) > 1 and (experts := load.model.blocks[-1].experts):
            # A rank sends and gets equally many tokens for each rank of its group.
            even = [[load.tokens * experts.active // degree] * degree] * 2
            stack.enter_context(mock.patch.object(FakeTensor, "tolist", return_value=even))
        if load.adapter and load.adapter.method == "qlora_4bit":
            stack.enter_context(
                mock.patch(
                    "bitsandbytes.nn.modules.fix_4bit_weight_quant_state_from_module",
                    lambda layer: setattr(layer.weight, "quant_state", layer.quant_state),
                )
            )
        yield


@contextmanager
def process_group(size: int) -> Iterator[None]:
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def memory_tracker(*held: Any) -> Any:
    from torch.distributed._tools.mem_tracker import MemTracker
    from torch.distributed._tools.mod_tracker import ModTracker

    class Tracker(MemTracker):
        _in_update = False

        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            # DTensor works out each result's shape on whole fake tensors, which no device would hold.
            frames = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
            if self._in_update and any(name.startswith("_propagate_tensor_meta") for name in frames):
                return function(*args, **(kwargs or {}))
            return super().__torch_dispatch__(function, types, args, kwargs)

    class NoModules(ModTracker):
        """The statistics by module are slow to keep, and their hooks fail on frozen weights."""

        def __enter__(self) -> Any:
            return self

        def __exit__(self, *_: Any) -> None:
            pass

    tracker = Tracker()
    tracker._mod_tracker = NoModules()
    tracker.track_external(*held)
    return tracker


def _trainer(stage: Training, folder: Path, fake: Any) -> tuple[Any, list[Any]]:
    """As the workload builds it, but with fake weights in place of a download."""
    import torch
    import transformers
    from datasets import Dataset
    from transformers.initialization import no_init_weights
    from trl import DPOConfig

    from launcher.plan import Job
    from launcher.workloads import models
    from launcher.workloads.rlhf.dpo import Dpo
    from launcher.workloads.rlhf.policy import load_reference
    from launcher.workloads.stage_run import StageRun
    from launcher.workloads.training.batches import Collator
    from launcher.workloads.training.managed_trainer import trainer_arguments
    from launcher.workloads.training.session import Session, choose_strategy
    from launcher.workloads.training.speed.recomputation import SelectiveRecomputation
    from launcher.workloads.training.starting_model import StartingModel
    from launcher.workloads.training.supervised_trainers import LanguageModelTrainer
    from launcher.workloads.training.world import World

    job = stage.job(Job("training", "", stage.context.instance, config=stage.settings.saved()))
    job.config["model"]["do_finetune"] = True
    settings = stage.settings_model.model_validate(job.config)
    world = World(0, stage.layout.processes, 0, torch.device("cpu"))
    strategy = choose_strategy(settings.model, world, settings.trainer.precision)
    session = Session(StageRun(settings, folder), world, strategy, None, None, {})
    fields = {
        key: copy.deepcopy(value) for key, value in stage.model_config.fields.items() if key != "name_or_path"
    }
    start = StartingModel(
        session, "fake", transformers.AutoConfig.for_model(**fields, decoder_start_token_id=0)
    )
    tokenizer = one_word_tokenizer()

    def fake_weights(source: str, config: Any, auto_class: Any = None, *, dtype: Any, **more: Any) -> Any:
        with no_init_weights():
            dtype = torch.bfloat16 if dtype == "auto" else dtype
            model = (auto_class or start.kind.auto_class).from_config(config, dtype=dtype)
        model.tie_weights()
        if layout := more.get("distributed_config"):
            return _distributed(model, layout)
        return _quantised(model, bits) if (bits := more.get("quantization_config")) else model

    with (
        mock.patch.object(models, "load_weights", fake_weights),
        mock.patch.object(World, "sum", return_value=[0]),
        # Fake tensors cannot be swapped for those of another device, and take no room where they are.
        mock.patch("launcher.workloads.training.sharding._EMPTY", "cpu"),
        mock.patch("torch.nn.Module.to_empty"),
        # The mesh computes with the ranks' numbers, so it needs real tensors.
        mock.patch("launcher.workloads.training.strategies.init_device_mesh", _real_mesh),
        fake,
    ):
        common = {"session": session, "processing_class": tokenizer, "model": start.build(tokenizer)}
        reference = load_reference(start) if hasattr(settings, "dpo") else None
    if hasattr(settings, "dpo"):
        arguments = trainer_arguments(session, DPOConfig, validates=False, max_steps=2, max_length=None)
        pairs = Dataset.from_list([{"prompt_ids": [0], "chosen_ids": [0], "rejected_ids": [0]}])
        with fake:
            trainer = Dpo(args=arguments, ref_model=reference, train_dataset=pairs, **common)
    else:
        passes = {"gradient_accumulation_steps": stage.rows.passes} if stage.rows else {}
        arguments = trainer_arguments(session, validates=False, max_steps=2, **passes)
        with fake:
            trainer = LanguageModelTrainer(args=arguments, collator=Collator(tokenizer, start.kind), **common)
    with fake:
        if arguments.activation_checkpointing:
            trainer.model.activation_checkpointing_enable()
        # Fake tensors have no values to hold a trial on.
        if settings.model.activation_checkpointing == "selective":
            SelectiveRecomputation(trainer.model).turn_on(ExitStack())
        if settings.trainer.chunked_loss:
            trainer.chunked_head.is_on, trainer.chunked_head._vocabulary = (
                True,
                start.config.get_text_config().vocab_size,
            )
        if stage.rows:
            _attend_by_document(trainer, stage.rows.width, stage.layout.context_degree)
        transformers.Trainer._prepare_for_training(trainer, 2, None, None)
    trainer.current_gradient_accumulation_steps = arguments.gradient_accumulation_steps
    states = (layer.quant_state for layer in trainer.model.modules() if getattr(layer, "quant_state", None))
    scales = [each for state in states for each in (state.absmax, state.state2.absmax)]
    return trainer, [trainer.model, reference, *scales]


def _attend_by_document(trainer: Any, width: int, degree: int) -> None:
    import torch.distributed as dist

    from launcher.workloads.training import document_attention
    from launcher.workloads.training.context_parallel import SplitAttention

    if degree > 1:
        trainer._split = SplitAttention(width, dist.new_group(range(degree)), 0, degree)
    document_attention.install(trainer.model, trainer._split or document_attention.DocumentAttention(width))


def _distributed(model: Any, layout: Any) -> Any:
    """Does what `from_pretrained` does before it reads the weights."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    with unset_fake_temporarily():
        layout, _, meshes = model.prepare_distribute_model(layout)
    return model.maybe_distribute_model(model, layout, meshes)


def _quantised(model: Any, config: Any) -> Any:
    """The packed values become plain parameters, as they do under FSDP. A fake tensor can be of no other class."""
    import torch
    from bitsandbytes.functional import quantize_4bit
    from torch._subclasses.fake_tensor import unset_fake_temporarily
    from transformers.integrations.bitsandbytes import replace_with_bnb_linear

    with unset_fake_temporarily():
        replace_with_bnb_linear(model, ["lm_head"], config)
    for layer in (layer for layer in model.modules() if hasattr(layer, "quant_state")):
        kind = {
            "quant_type": layer.weight.quant_type,
            "compress_statistics": layer.weight.compress_statistics,
        }
        whole = torch.empty(layer.weight.shape, dtype=config.bnb_4bit_compute_dtype)
        packed, layer.quant_state = quantize_4bit(whole, quant_storage=layer.quant_storage, **kind)
        layer.weight = torch.nn.Parameter(packed, requires_grad=False)
        vars(layer.weight).update(kind)
    model.is_loaded_in_4bit = True
    return model


def _real_mesh(*arguments: Any, **options: Any) -> Any:
    from torch._subclasses.fake_tensor import unset_fake_temporarily
    from torch.distributed.device_mesh import init_device_mesh

    with unset_fake_temporarily():
        return init_device_mesh(*arguments, **options)


def one_word_tokenizer() -> Any:
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")


def _batch(stage: Training, kind: str) -> dict[str, Any]:
    """Of the full width, with a target at every position."""
    import torch

    from launcher.workloads.training.document_attention import STARTS

    load = stage.load(stage.model_config.read())
    if rows := stage.rows:
        row = torch.ones(1, rows.each_pass * rows.width, dtype=torch.long)
        batch = {name: row.clone() for name in ("input_ids", "labels", "position_ids")}
        starts = torch.zeros(rows.each_pass + 1, dtype=torch.int32)
        return batch | {"is_token": row.bool(), "targets": row.sum(), STARTS: starts}
    names = ["input_ids", "labels", "position_ids" if kind == "causal" else "attention_mask"]
    if load.objective == "dpo":
        names = ["input_ids", "attention_mask", "completion_mask"]
    return {name: torch.ones(load.rows, load.width, dtype=torch.long) for name in names}


def fake_mode() -> Any:
    import torch
    from torch._subclasses import FakeTensorMode

    class Mode(FakeTensorMode):
        def dispatch(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            """Where the data would decide: a single value is 1, and a mask selects everything."""
            if function is torch.ops.aten._local_scalar_dense.default:
                return 1
            if function is torch.ops.aten.nonzero.default:
                with self:
                    return torch.zeros(args[0].numel(), args[0].dim(), dtype=torch.long)
            if function is torch.ops.aten.index.Tensor and getattr(args[1][0], "dtype", None) is torch.bool:
                with self:
                    return args[0].flatten(0, args[1][0].dim() - 1).clone()
            return super().dispatch(function, types, args, kwargs)

    return Mode(allow_non_fake_inputs=True)
