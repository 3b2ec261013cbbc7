import subprocess

import pytest

from validations.secret_forms import is_secret_name

VALUE = "s3cr3t-Value-9"
PRINTS_IT = """
import os, pathlib
print("the token is", os.environ["MY_TOKEN"])
pathlib.Path(os.environ["PROOF"]).write_text(os.environ["MY_TOKEN"])
"""


def files_holding(folder, text):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "db_password", "apiKey"]
)
def test_names_of_secrets(name):
    assert is_secret_name(name)


@pytest.mark.parametrize("name", ["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "KEYBOARD", "MONKEY"])
def test_names_match_by_whole_word(name):
    assert not is_secret_name(name)


def test_a_secret_reaches_the_job_and_stands_in_no_file_or_log(launcher):
    proof = launcher.folder / "proof"
    done = launcher.cli(*launcher.script(PRINTS_IT), f"env_vars.MY_TOKEN={VALUE}", f"env_vars.PROOF={proof}")
    assert proof.read_text() == VALUE
    assert "the token is ***" in done.stdout
    assert files_holding(launcher.results, VALUE) == []


@pytest.mark.parametrize(
    "given",
    [
        [f"recipes.model.hf_access_token={VALUE}"],
        [f"+recipes.model.hf_access_token='{VALUE}'"],
        [f"recipes.model={{hf_access_token:{VALUE}}}"],
        [f"env_vars={{HF_TOKEN:{VALUE}}}"],
        [f"env_vars.HF_TOKEN={VALUE}", "env_vars.HF_TOKEN=another-one"],
    ],
)
def test_a_dry_run_stores_no_secret(launcher, given):
    run = launcher.dry_run("recipes=llama/7b_finetune", "cluster=slurm", *given)
    assert files_holding(run, VALUE) == []
    assert "HF_TOKEN" in (run / "submit.sh").read_text()


def test_submitting_reads_secrets_from_the_environment_and_refuses_without_them(launcher):
    proof = launcher.folder / "proof"
    run = launcher.dry_run(*launcher.script(PRINTS_IT), "env_vars.MY_TOKEN=old", f"env_vars.PROOF={proof}")
    assert "MY_TOKEN" in launcher.cli("submit", run, expect=2).stderr
    by_hand = subprocess.run([run / "submit.sh"], capture_output=True, text=True)
    assert (by_hand.returncode, "MY_TOKEN" in by_hand.stderr) == (2, True)
    launcher.cli("submit", run, env={"MY_TOKEN": VALUE})
    assert proof.read_text() == VALUE


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ([f"env_vars.HF_TOKEN={VALUE}", "env_vars.COPY=${env_vars.HF_TOKEN}"], "another key holds its value"),
        ([f"recipes.model.hf_acess_token={VALUE}"], "mean hf_access_token?"),
        ([f"git.tokn={VALUE}"], "mean token?"),
        ([f"env_vars.MY-TOKEN={VALUE}"], "underscores"),
        ([f"git.repo_url_or_path=https://me:{VALUE}@example.invalid/r.git"], "git.token"),
        ([f"env_vars.HF_TOKEN={VALUE}", "recipes.model.hf_access_token=other"], "two different values"),
    ],
)
def test_a_refusal_does_not_repeat_the_secret(launcher, overrides, said):
    message = launcher.refused(*overrides)
    assert (said in message, VALUE in message) == (True, False), message
