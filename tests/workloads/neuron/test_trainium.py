"""No Trainium is at hand: the workload runs on a stand-in, whose calls are held against the real source."""

import ast
import json
import os
import subprocess
import sys
import zipfile

import pytest

from launcher.agent import contract
from launcher.stages.training.trainium import REQUIREMENT
from tests.support.driver import ROOT

RECIPE = "recipes=llama3/8b_lora_trn1"


def test_the_job_has_neurons_image_and_packages_and_a_cache_that_outlives_the_run(launcher):
    run = launcher.dry_run(RECIPE, "cluster=k8s") / "training"
    assert "neuron/pytorch-training-neuronx:2.8.0" in (run / "manifest.yaml").read_text()
    assert REQUIREMENT in json.loads((run / "job.json").read_text())["install"]
    assert REQUIREMENT in (ROOT / "docker/Dockerfile.neuron").read_text()
    script = (run / "run.sh").read_text()
    assert all(
        words in script for words in ("--nproc-per-node 32", '"$LAUNCHER_RUN_DIR"/../neuron-compile-cache')
    )


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("instance_type=p5.48xlarge", "runs on Trainium"),
        ("recipes.model.strategy=fsdp", "model.strategy = 'fsdp'"),
        ("recipes.model.peft.peft_type=qlora_4bit", "cannot use it"),
        ("recipes.trainer.on_out_of_memory=shrink", "does not heal itself"),
        ("recipes.trainer.on_divergence=rollback", "does not heal itself"),
        ("recipes.trainer.leap_threshold=2", "does not heal itself"),
        ("recipes.model.max_context_width=3000", "multiple of 2048"),
        ("recipes.model.tensor_model_parallel_degree=6", "Use 4 or 8"),
        ("recipes.model.hf_model_name_or_path=mistralai/Mistral-7B-v0.3", "only a trained model of the type"),
    ],
)
def test_what_neuron_cannot_do_is_refused(launcher, override, words):
    assert words in launcher.refused(RECIPE, "cluster=slurm", override)


@pytest.fixture(scope="module")
def on_stand_in(shared_launcher):
    from tests.support.finished_models import write_model
    from tests.support.neuron_stand_in import run_workload
    from tests.support.training_runs import attempt

    model = write_model(shared_launcher.folder / "model")

    def run(name, method="finetune", data="builtin:python_reference_completions", **env):
        settings = {
            "trainer": "{devices: 1, max_steps: 8, accumulate_grad_batches: 1}",
            "model": "{tensor_model_parallel_degree: 1, train_batch_size: 8, max_context_width: 48}",
            "model.attn_implementation": "eager",
            "model.optim.lr": 0.01,
            "model.hf_model_name_or_path": model,
            "model.data.train_dir": data,
            "model.data.max_lost_share": 1,
        }
        overrides = (f"recipes.{key}={value}" for key, value in settings.items())
        (job,) = shared_launcher.plan(f"recipes=llama3/1b_{method}_trn2", "cluster=slurm", *overrides).jobs
        return attempt(shared_launcher.folder / name, job.config, run_workload, env=env)

    return run


@pytest.fixture(scope="module")
def adapted(on_stand_in):
    return on_stand_in("adapted", "lora")


@pytest.mark.slow
def test_a_warned_run_pauses_and_ends_on_the_weights_of_an_undisturbed_one(on_stand_in):
    whole = on_stand_in("whole")
    assert whole.figures("loss")[-1] < whole.figures("loss")[0]
    first = on_stand_in("warned", WARN_AT="3")
    assert (first.paused, first.checkpoints, first.output.exists()) == (True, ["checkpoint-3"], False)
    resumed = on_stand_in("warned")
    assert resumed.figures("loss") == whole.figures("loss")
    assert all(value.equal(resumed.weights()[name]) for name, value in whole.weights().items())


@pytest.mark.slow
def test_a_checkpoint_records_its_data_and_validation_files_are_named(on_stand_in, shared_launcher):
    for split, count in (("train", 16), ("validation", 3)):
        shared_launcher.write(f"data/{split}.txt", "".join(f"{split} {number}\n" for number in range(count)))
    stage = on_stand_in("divided", data=shared_launcher.folder / "data", WARN_AT="1").folder

    account = json.loads((stage / "checkpoints/checkpoint-1/data.json").read_text())
    assert (account["trained"], account["held_out"]) == (16, 3)
    assert "3 validation records are only held out" in (stage / "warnings.txt").read_text()


@pytest.mark.slow
def test_lora_gives_an_adapter_that_loads(adapted):
    from launcher.workloads import models

    assert models.load(adapted.output).model.peft_config["default"].r == 16


@pytest.mark.slow
def test_extracting_graphs_records_nothing(on_stand_in):
    folder = on_stand_in("compiled", NEURON_EXTRACT_GRAPHS_ONLY="1").folder
    assert not {"metrics.jsonl", "checkpoints", "output"} & {path.name for path in folder.iterdir()}


@pytest.mark.slow
def test_the_compile_step_runs_the_same_command_before_the_ranks_start(adapted, launcher, monkeypatch):
    from launcher.settings.training import TrainingSettings
    from launcher.workloads.neuron.start import start
    from launcher.workloads.stage_run import StageRun

    launcher.write("bin/neuron_parallel_compile", '#!/bin/sh\necho "$@" >"$0.called"\n').chmod(0o755)
    monkeypatch.syspath_prepend(launcher.write("packages/optimum/__init__.py", "").parents[1])
    monkeypatch.setenv("PATH", f"{launcher.folder / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv(contract.STAGE_DIR, str(adapted.folder))
    monkeypatch.setattr(sys, "argv", ["start", "--nproc-per-node", "32"])
    started = []
    monkeypatch.setattr(os, "execv", lambda _, command: started.extend(command))
    start(StageRun.load(TrainingSettings))
    compiled = (launcher.folder / "bin/neuron_parallel_compile.called").read_text().split()
    assert (
        compiled
        == started
        == [
            sys.executable,
            "-m",
            "launcher.workloads.loopback",
            "torch.distributed.run",
            "--nproc-per-node",
            "32",
        ]
    )


def definitions(wheel):
    """The package's classes, functions and methods for training, by name, and its modules' text."""
    with zipfile.ZipFile(wheel) as archive:
        texts = {name: archive.read(name).decode() for name in archive.namelist() if name.endswith(".py")}
    found = {}
    for name, text in texts.items():
        for node in (
            ast.parse(text).body if any(p in name for p in ("/trainers/", "/training/", "/peft/")) else ()
        ):
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                found[node.name] = node
                found |= {f"{node.name}.{m.name}": m for m in node.body if isinstance(m, ast.FunctionDef)}
    return found, texts


@pytest.mark.slow
def test_every_call_matches_the_source_of_optimum_neuron(adapted, tmp_path):
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--no-deps",
        "--dest",
        tmp_path,
        REQUIREMENT,
    ]
    subprocess.run(download, check=True)
    theirs, texts = definitions(next(tmp_path.glob("*.whl")))

    calls = [json.loads(line) for line in (adapted.folder / "calls.jsonl").read_text().splitlines()]
    assert len(calls) == 5
    for name, positional, keywords in calls:
        node = theirs[name]
        if isinstance(node, ast.ClassDef):
            assert set(keywords) <= {
                field.target.id for field in node.body if isinstance(field, ast.AnnAssign)
            }
            continue
        names = [argument.arg for argument in node.args.args if argument.arg != "cls"]
        assert len(names) >= positional and set(
            names[positional : len(names) - len(node.args.defaults)]
        ) <= set(keywords)
        # What `from_pretrained` does not name, the class that it hands over to must name or pop.
        inner = ast.unparse(theirs["NeuronModelMixin.from_pretrained"]) if node.args.kwarg else ""
        assert all(key in names or f"pop('{key}'" in inner or f" {key}: " in inner for key in keywords), name

    for node in ast.parse((ROOT / "launcher/workloads/neuron/train.py").read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("optimum"):
            assert all(
                alias.name in texts[f"{node.module.replace('.', '/')}/__init__.py"] for alias in node.names
            )
        if isinstance(node, ast.ClassDef):
            assert all(
                f"NeuronTrainer.{m.name}" in theirs for m in node.body if isinstance(m, ast.FunctionDef)
            )
    for owner in ("NeuronModelMixin", "NeuronPeftModel"):
        assert "is_main_process" in [
            argument.arg for argument in theirs[f"{owner}.save_pretrained"].args.args
        ]
    assert "self.global_step_last_logged = 0" in ast.unparse(theirs["NeuronTrainer.setup_training"])
    assert "NEURON_EXTRACT_GRAPHS_ONLY" in texts["optimum/neuron/utils/misc.py"]
