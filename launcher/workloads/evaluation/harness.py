"""Runs lm-evaluation-harness on a model as we load it, so that every kind of adapter can be evaluated."""

import json
import os
from functools import cached_property
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable

from launcher.agent.files import atomic_file
from launcher.settings.evaluation import HarnessSettings
from launcher.workloads.data import hub_client
from launcher.workloads.data.account import Account
from launcher.workloads.evaluation.custom_tasks import OwnTask
from launcher.workloads.evaluation.results import Metrics, measure_and_report, take_gpus
from launcher.workloads.evaluation.subjects import context_width
from launcher.workloads.generation import generates_in_batches
from launcher.workloads.heartbeats import while_computing
from launcher.workloads.models import Kind, Loaded, is_classifier
from launcher.workloads.stage_run import StageRun, WorkloadError, run_workload
from launcher.workloads.tokens.vocabulary import adopt_template
from validations.errors import suggest

_KEPT = ("results", "groups", "n-shot", "n-samples", "versions", "higher_is_better", "lm_eval_version")


class _Model(HFLM):
    batch_size_per_gpu: int

    def __init__(self, loaded: Loaded, settings: HarnessSettings) -> None:
        self._asked_width = settings.max_context_width
        backend, size = loaded.kind.value, settings.batch_size
        super().__init__(loaded.model, tokenizer=loaded.tokenizer, backend=backend, batch_size=size)

    @cached_property
    def max_length(self) -> int:
        return context_width(self.model, self._asked_width, super().max_length)

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> Any:
        usual = self.batch_size_per_gpu
        self.batch_size_per_gpu = usual if generates_in_batches(self.model) else 1
        try:
            return super().generate_until(requests, disable_tqdm)
        finally:
            self.batch_size_per_gpu = usual


class _Tasks(TaskManager):
    def load(self, task_list: Any) -> Any:
        """Names a task's only split as its few-shot split, so that no question is used as its own example."""
        found = super().load(task_list)
        for task in found["tasks"].values():
            examples = getattr(task, "fewshot_cfg", None)
            has_other_splits = task.has_training_docs() or task.has_validation_docs()
            if examples and examples.split is None and examples.samples is None and not has_other_splits:
                examples.split = task.config.test_split
        return found


def _task_manager(settings: HarnessSettings) -> Any:
    # Indexing the harness's own tasks takes ten seconds, so it is done only if a name may be among them.
    manager = _Tasks(include_path=settings.include_path, include_defaults=False)
    if not set(settings.tasks) <= set(manager.all_subtasks):
        manager = _Tasks(include_path=settings.include_path)
    for name in settings.tasks:
        if name not in manager.all_tasks:
            cure = suggest(name, manager.all_tasks) or "`lm-eval ls tasks` lists them."
            raise WorkloadError(f"tasks: the harness has no task {name!r}. {cure}")
    return manager


def _fetch_tasks(settings: HarnessSettings, manager: Any) -> None:
    """Downloads the tasks' data into the cache, so that an error shows before a model is loaded."""
    if settings.allow_code_execution:
        os.environ["HF_ALLOW_CODE_EVAL"] = "1"
    hub_client.install()
    for name in settings.tasks:
        try:
            found = manager.load([name])
        except OSError as error:
            raise WorkloadError(
                f"tasks: cannot get the data of {name}: {error} "
                "On a node with no network, fill the cache in HF_HOME first, or use custom_tasks."
            ) from error
        if not settings.allow_code_execution and any(
            task.config.unsafe_code for task in found["tasks"].values()
        ):
            raise WorkloadError(
                f"tasks: {name} runs code that the model writes. Set allow_code_execution=true."
            )


def _figures(results: dict[str, dict[str, Any]]) -> Metrics:
    """Flattens `{"gsm8k": {"exact_match,strict": 1}}` to `gsm8k/exact_match,strict`, without the filter `none`."""
    return {
        f"{task}/{name.removesuffix(',none')}": float(value)
        for task, figures in results.items()
        for name, value in figures.items()
        if "," in name and not isinstance(value, str)
    }


def evaluate(run: StageRun[HarnessSettings]) -> None:
    take_gpus(run)
    settings = run.settings
    with while_computing(run):
        manager = _task_manager(settings)
        _fetch_tasks(settings, manager)
        own = [OwnTask.read(run, name) for name in settings.custom_tasks]
    if own:
        Account.total(task.account for task in own).write(run.folder)

    def measure(loaded: Loaded, prefix: str) -> Metrics:
        if loaded.kind is Kind.MASKED:
            raise WorkloadError("the harness cannot score a masked model. Use evaluation=generic/loss.")
        if is_classifier(loaded.model.config):
            raise WorkloadError("the model is a classifier or a reward model. Use evaluation=generic/loss.")
        adopt_template(loaded.tokenizer, settings.chat_template, adds_tokens=False)
        saved = loaded.tokenizer.init_kwargs.get("system_prompt")
        system = saved if settings.system_prompt is None else settings.system_prompt
        if settings.apply_chat_template and loaded.tokenizer.chat_template is None:
            raise WorkloadError("the model has no chat template. Set apply_chat_template=false.")
        model = _Model(loaded, settings)
        width = model.max_length
        found = simple_evaluate(
            model,
            tasks=[*settings.tasks, *(task.config(loaded.tokenizer, width, settings.limit) for task in own)],
            task_manager=manager,
            num_fewshot=settings.num_fewshot,
            limit=settings.limit,
            apply_chat_template=settings.apply_chat_template,
            system_instruction=system if settings.apply_chat_template else None,
            confirm_run_unsafe_code=settings.allow_code_execution,
            log_samples=False,
        )
        kept = {"format": 1, **{name: found[name] for name in _KEPT if name in found}}
        with atomic_file(run.output_dir / f"{prefix}lm_eval.json", parents=True) as file:
            file.write(json.dumps(kept, indent=2, default=handle_non_serializable).encode())
        return {**_figures(found["results"]), "window": width}

    data = [*settings.tasks, *(task.path for task in settings.custom_tasks.values())]
    measure_and_report(run, data, measure)


if __name__ == "__main__":
    run_workload(HarnessSettings, evaluate)
