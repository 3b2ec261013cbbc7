import json
import os
import subprocess
import sys

import pytest
import yaml

from launcher.stages.evaluation.stages import HarnessSettings
from launcher.workloads.stage_run import StageRun, WorkloadError
from tests.support.finished_models import results, run_stage, write_adapter, write_lines, write_model

pytestmark = pytest.mark.slow

WORDS = ["class", "name", "object", "loop", "value", "block"]
QUESTIONS = [
    {
        "prompt": f"The {word} is a",
        "choices": WORDS[: n % 3 + 2],
        "answer": n % 2,
        "completion": "x",
        "text": f"A {word}.",
    }
    for n, word in enumerate(WORDS * 3)
]
METHODS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    },
    "prose": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), initializer_range=0.3)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    import datasets

    from launcher.workloads.evaluation.harness import evaluate

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return lambda source, **settings: results(
        run_stage(evaluate, HarnessSettings, tmp_path / "stage", source, **settings)
    )


def test_the_figures_equal_those_of_the_harnesss_own_command(model, measure, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", model)
    file, tasks = write_lines(tmp_path / "questions.jsonl", QUESTIONS), tmp_path / "tasks"
    tasks.mkdir()
    for name, method in METHODS.items():
        data = {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": file}},
            "test_split": "test",
        }
        (tasks / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **data, **method}))
    subprocess.run(
        [
            *(
                sys.executable,
                "-m",
                "lm_eval",
                "run",
                "--model",
                "hf",
                "--device",
                "cpu",
                "--batch_size",
                "8",
            ),
            *("--model_args", f"pretrained={model},peft={adapter}", "--include_path", tasks),
            *("--tasks", "choice,prose", "--output_path", tmp_path / "theirs"),
        ],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")},
        check=True,
    )
    theirs = json.loads(next((tmp_path / "theirs").rglob("results*.json")).read_text())["results"]
    own = {
        "my_choice": {"path": file, "type": "multiple_choice"},
        "my_prose": {"path": file, "type": "perplexity"},
    }
    report = measure(
        adapter, tasks=list(METHODS), include_path=str(tasks), custom_tasks=own, compare_with_base=True
    )
    for task, metric in [
        ("choice", "acc"),
        ("choice", "acc_norm"),
        ("prose", "bits_per_byte"),
        ("prose", "word_perplexity"),
    ]:
        ours = report["metrics"]
        expected = pytest.approx(theirs[task][f"{metric},none"], rel=1e-6)
        assert (ours[f"{task}/{metric}"], ours[f"my_{task}/{metric}"]) == (expected, expected)
    assert report["base"]["metrics"]["prose/bits_per_byte"] != report["metrics"]["prose/bits_per_byte"]


@pytest.mark.parametrize("method", ["prompt", "bottleneck"])
def test_other_adapters_run_on_texts_longer_than_the_context(measure, tmp_path, method):
    adapter = write_adapter(tmp_path / "adapter", write_model(tmp_path / "gpt2", "gpt2"), method)
    own = {
        "prose": {"path": "builtin:python_reference", "type": "perplexity"},
        "pairs": {"path": "builtin:python_reference_completions", "type": "generation", "max_new_tokens": 8},
    }
    report = measure(adapter, custom_tasks=own, limit=2, num_fewshot=1, compare_with_base=True)
    assert report["metrics"]["pairs/exact_match"] == 0
    assert report["metrics"]["prose/bits_per_byte"] != report["base"]["metrics"]["prose/bits_per_byte"]


def test_an_answer_may_be_a_position_or_the_choice_itself(tmp_path):
    from launcher.workloads.evaluation.custom_tasks import OwnTask

    def read(path, **keys):
        task = {"path": path, "type": "multiple_choice", **keys}
        return OwnTask.read(StageRun(HarnessSettings(custom_tasks={"sums": task}), tmp_path), "sums").rows

    def positions(*answers, **keys):
        records = [
            {"Prompt": "1 + 1 =", "choices": ["2", "1", "three"], "answer": answer} for answer in answers
        ]
        return [row["answer"] for row in read(write_lines(tmp_path / "task.jsonl", records), **keys)]

    assert positions(0, 2, "three", "2") == [0, 2, 2, 0]
    assert positions(1, 3, skip_broken_lines=True) == [1]
    with pytest.raises(WorkloadError, match="line 2: 'answer' is 3; give one of the choices"):
        positions(0, 3)
    (tmp_path / "task.csv").write_text('prompt,choices,answer\n1 + 1 =,"[2, 1, 0]",2\n')
    with pytest.raises(WorkloadError, match="could be a choice or a position"):
        read(str(tmp_path / "task.csv"))


def test_a_misspelt_task_is_found_before_any_model_is_loaded(measure):
    with pytest.raises(WorkloadError, match="Did you mean hellaswag"):
        measure("/no/such/model", tasks=["helaswag"])
