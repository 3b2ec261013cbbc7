"""Stands in for optimum-neuron and torch_xla on one CPU rank. It really trains, and notes how it was called."""

import dataclasses
import json
import os
import runpy
import shutil
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

from launcher.agent import contract


def _note(name, positional, keywords):
    with Path(os.environ[contract.STAGE_DIR], "calls.jsonl").open("a") as file:
        file.write(json.dumps([name, len(positional), sorted(keywords)]) + "\n")


def _noted(name, function):
    def call(*positional, **keywords):
        _note(name, positional, keywords)
        return function(*positional, **keywords)

    return call


@dataclasses.dataclass(init=False)
class Arguments(SimpleNamespace):
    trn_config = None

    def __init__(self, **keywords):
        _note("NeuronTrainingArguments", (), keywords)
        super().__init__(**keywords)


class Trainer:
    """The order of NeuronTrainer's callbacks, which knows nothing of resuming."""

    def __init__(self, **keywords):
        _note("NeuronTrainer.__init__", (self,), keywords)
        vars(self).update(keywords)

    def _tell(self, event, **more):
        parts = {"model": self.model, "optimizer": self.optimizer, "lr_scheduler": self.lr_scheduler}
        getattr(self.callbacks[0], event)(self.args, self.state, self.control, **parts, **more)

    def setup_training(self):
        import torch
        import transformers

        self.state, self.control = (
            transformers.TrainerState(max_steps=self.args.max_steps),
            transformers.TrainerControl(),
        )
        self.optimizer = torch.optim.AdamW(
            [p for p in self.model.parameters() if p.requires_grad], self.args.learning_rate
        )
        self.lr_scheduler = transformers.get_scheduler(
            self.args.lr_scheduler_type, self.optimizer, self.args.warmup_steps, self.args.max_steps
        )
        self._tell("on_train_begin")

    def train(self):
        import torch

        self.setup_training()
        sampler, size = self._get_train_sampler(self.train_dataset), self.args.per_device_train_batch_size
        shapes = set()
        for batch in torch.utils.data.DataLoader(
            self.train_dataset, size, sampler=sampler, collate_fn=self.data_collator
        ):
            shapes.add(batch["input_ids"].shape)
            assert len(shapes) == 1, "each shape would be compiled"
            loss = self.model(**batch).loss
            loss.backward()
            self.optimizer.step()
            self.lr_scheduler.step()
            self.optimizer.zero_grad()
            self.state.global_step += 1
            if str(self.state.global_step) == os.environ.get("WARN_AT"):
                Path(os.environ[contract.STOP_FILE]).touch()
            self._tell("on_step_end")
            self._tell("on_log", logs={"loss": loss.item()})
            if self.control.should_training_stop or self.state.global_step >= self.state.max_steps:
                break


def _load(source, trn_config, **keywords):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(source, **keywords)


def _adapt(model, config):
    import peft

    adapted = peft.get_peft_model(model, config)
    save = adapted.save_pretrained
    adapted.save_pretrained = lambda folder, **keywords: save(f"{folder}/adapter_default", **keywords)
    return adapted


def _consolidate(pieces, output):
    output.mkdir(exist_ok=True)
    for file in pieces.rglob("*.safetensors"):
        shutil.copy(file, output)


def run_workload():
    import peft  # noqa: F401 (it and transformers must not take the stand-in for a real XLA)

    import launcher.workloads.neuron.examples  # noqa: F401

    consolidate = "consolidate_model_parallel_checkpoints_to_unified_checkpoint"
    loader = SimpleNamespace(from_pretrained=_noted("_BaseNeuronModelClass.from_pretrained", _load))
    modules = {
        "optimum.neuron": {"NeuronTrainer": Trainer, "NeuronTrainingArguments": Arguments},
        "optimum.neuron.peft": {"get_peft_model": _noted("get_peft_model", _adapt)},
        "optimum.neuron.models.training": {
            "NeuronModelForCausalLM": loader,
            consolidate: _noted(consolidate, _consolidate),
        },
        "torch_xla": {},
        "torch_xla.core": {},
        "torch_xla.core.xla_model": {
            "rendezvous": lambda tag: None,
            "mesh_reduce": lambda tag, value, reduce: reduce([value]),
        },
    }
    for name, members in modules.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)
    runpy.run_module("launcher.workloads.neuron", run_name="__main__")
