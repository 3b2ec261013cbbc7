import json
from contextlib import chdir

import pytest

from launcher.config.compose import Collection
from launcher.planning import preflight
from launcher.runs.run import Run
from launcher.verbs import launching
from validations.errors import ConfigError

DATA = "recipes.model.data.train_dir"
GATED = ("recipes=llama3/8b_lora", "cluster=slurm")


@pytest.fixture
def checked(launcher, monkeypatch):
    """The warnings of a real launch, which stops short of submitting."""
    for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(launcher.folder / "hf"))

    def check(*overrides):
        with chdir(launcher.folder):
            return launching.write(launching.draft(overrides, Collection()), overrides).warnings

    return check


def test_missing_data_is_refused_before_anything_is_written_also_in_a_dry_run(launcher, checked):
    for dry_run in ("false", "true"):
        with pytest.raises(ConfigError, match=r"train_dir = .*gone.jsonl.*does not exist.*skip_checks=paths"):
            checked(f"{DATA}=gone.jsonl", f"dry_run={dry_run}")
    assert not launcher.results.exists()
    assert checked(f"{DATA}=gone.jsonl", "skip_checks=paths") == []


def test_a_dry_run_warns_of_data_that_only_the_cluster_may_have(checked):
    (warning,) = checked(f"{DATA}=gone.jsonl", "cluster=slurm", "dry_run=true")
    assert "does not exist here, but it may exist only on the cluster" in warning


def test_submit_makes_the_checks_that_the_dry_run_left_out(launcher):
    data = launcher.write("gone.jsonl", "")
    run = launcher.dry_run(f"{DATA}=gone.jsonl")
    data.unlink()
    assert "--skip-checks paths" in launcher.cli("submit", run, expect=2).stderr
    assert preflight.before_submit([Run.open(run)], ["paths"]) == []
    launcher.write("gone.jsonl", '{"text": "here now"}\n')
    assert preflight.before_submit([Run.open(run)]) == []


@pytest.mark.slow
def test_a_sweep_is_checked_too(launcher):
    assert (
        "does not exist"
        in launcher.cli("-m", f"{DATA}=gone.jsonl", "recipes.model.seed=1,2", expect=2).stderr
    )
    assert not launcher.results.exists()


@pytest.mark.parametrize(
    ("more", "maker"),
    [
        (["pre_script=./fetch.sh"], "pre_script"),
        (["node_setup=[{step: command, run: ./fetch.sh}]"], "node_setup"),
        (["stages=[custom,training]"], "the stage custom"),
        (["cluster=slurm", "container=/images/ours.sqsh"], "the image"),
    ],
)
def test_a_path_that_something_else_may_provide_only_warns(checked, more, maker):
    (warning,) = checked(f"{DATA}=/made/later.jsonl", *more)
    assert f"but {maker} may" in warning


def test_a_path_in_a_container_is_looked_for_where_it_is_mounted_from(launcher, checked):
    folder = launcher.write("data/a.jsonl", '{"text": "x"}\n').parent
    mounted = ("cluster=slurm", "container=/images/ours.sqsh", f"container_mounts={folder}:/inside")
    assert checked(*mounted, f"{DATA}=/inside/*.jsonl") == []
    with pytest.raises(ConfigError, match=r"data/b\.jsonl"):
        checked(*mounted, f"{DATA}=/inside/b.jsonl")


@pytest.mark.parametrize(
    ("launch", "key", "good", "needed"),
    [
        ((), DATA, {"Prompt": "a", "completion": "b"}, "'prompt' and 'completion'"),
        (("recipes=smollm2/135m_dpo",), DATA, {"prompt": "a", "chosen": "b", "rejected": "c"}, "'chosen'"),
        (("recipes=smollm2/135m_grpo",), DATA, {"prompt": "a", "answer": "1"}, "'prompt'"),
        (("pipeline=tiny",), "evaluation.data.val_dir", {"text": "a"}, "'text'"),
        (("stages=[data_preparation]",), "data_preparation.data.train_dir", {"text": "a"}, "'text'"),
    ],
)
def test_the_first_records_need_the_columns_of_their_stage(launcher, checked, launch, key, good, needed):
    launcher.write("good.jsonl", json.dumps(good) + "\n")
    launcher.write("bad.jsonl", '{"remark": "a"}\n')
    assert not any("good.jsonl" in warning for warning in checked(*launch, f"{key}=good.jsonl"))
    with pytest.raises(ConfigError, match=f"bad.jsonl, line 1: .*{needed}.*'remark'"):
        checked(*launch, f"{key}=bad.jsonl")


def test_the_data_is_read_with_the_users_reading_keys(launcher, checked):
    launcher.write("sheet.csv", "\ufeffQuestion;Answer\r\na;b\r\n")
    launcher.write("torn.jsonl", '{"text": "a"}\n{"te\n')
    assert (
        checked(f"{DATA}=sheet.csv", "recipes.model.data.columns={prompt: question, completion: answer}")
        == []
    )
    skipping = (f"{DATA}=torn.jsonl", "recipes.model.data.skip_broken_lines=true")
    with pytest.raises(ConfigError, match=r"1 dropped \(broken; the first is in .*torn.jsonl, line 2"):
        checked(*skipping)
    assert checked(*skipping, "recipes.model.data.max_lost_share=0.5") == []


def test_an_empty_file_a_folder_with_no_model_and_a_slip_in_a_relative_path_are_noticed(launcher, checked):
    launcher.write("data/sheet.csv", "prompt,completion\r\n")
    with pytest.raises(ConfigError, match="holds no record"):
        checked(f"{DATA}=data/sheet.csv")
    with pytest.raises(ConfigError, match=r"holds no config\.json"):
        checked("recipes=tiny/pretrain", "recipes.model.hf_model_name_or_path=data")
    [warning] = checked(f"{DATA}=data/sheet.cvs")
    assert "does not exist here" in warning and "on the hub" in warning
    assert checked(f"{DATA}=owner/name") == []


def test_a_gated_model_needs_a_token_from_somewhere(launcher, checked, monkeypatch):
    with pytest.raises(ConfigError, match=r"gated.*HF_TOKEN"):
        checked(*GATED)
    with pytest.raises(ConfigError, match="gated"):
        checked(*GATED, "recipes.model.hf_model_name_or_path=meta-llama/Llama-3.1-8B-Instruct")
    assert checked(*GATED, "recipes.model.hf_access_token=hf_0123456789") == []
    launcher.write("hf/token", "hf_0123456789")
    assert checked(*GATED) == []
    # Pods do not see this machine's token file.
    with pytest.raises(ConfigError, match="gated"):
        checked(GATED[0], "cluster=k8s")
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    assert not any("gated" in warning for warning in checked(GATED[0], "cluster=k8s"))


def test_validating_on_the_training_file_is_refused_before_the_queue(launcher, checked):
    launcher.write("all.jsonl", "".join(json.dumps({"text": f"line {n}"}) + "\n" for n in range(30)))
    with pytest.raises(ConfigError, match=r"30 of 60 records.*also trained on"):
        checked(f"{DATA}=all.jsonl", "recipes.model.data.val_dir=all.jsonl")
