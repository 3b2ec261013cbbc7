"""Secrets are found by name, form and value in every key, and are carried in a variable or refused."""

import json

import pytest
import yaml

from launcher.cli.launch import launch
from tests.config.test_secrets import files_holding
from validations.secret_forms import is_secret_name, redact

VALUE = "s3cr3tValue9"
SHAPED = "ghp_" + "aB3" * 12
DATA = "recipes.model.data.train_dir"
ARGS = "training_cfg.script_args"
SCRIPT = "training_cfg.entry_script=train.py"


@pytest.fixture(autouse=True)
def script(launcher):
    launcher.write("train.py", "")


REFUSED = [
    ([SCRIPT, f"{ARGS}=[{{--hub_token:{VALUE}}}]"], 'os.environ["HF_TOKEN"]'),
    ([SCRIPT, f"{ARGS}=['--token={VALUE}']"], "env_vars.TOKEN"),
    ([SCRIPT, f"{ARGS}=--api-key={VALUE}"], "env_vars.API_KEY"),
    ([SCRIPT, f"{ARGS}=[--lr,1,--db-password,{VALUE}]"], "env_vars.DB_PASSWORD"),
    ([SCRIPT, f"{ARGS}=['logger.wandb_key={VALUE}']"], "env_vars.WANDB_KEY"),
    ([SCRIPT, f'{ARGS}=[\'{{"api_key": "{VALUE}"}}\']'], "env_vars.API_KEY"),
    ([SCRIPT, f"{ARGS}=[{{--db:'postgres://me:{VALUE}@db/x'}}]"], "env_vars."),
    ([SCRIPT, f"{ARGS}=['https://host/a?X-Amz-Signature={VALUE}']"], "env_vars."),
    ([SCRIPT, f"{ARGS}=[{SHAPED}]"], "an access token"),
    ([f"recipes.trainer.args.hub_token={VALUE}"], "env_vars.HF_TOKEN"),
    ([f"pre_script=export HF_TOKEN={VALUE}"], '"$HF_TOKEN"'),
    ([f"pre_script=PGPASSWORD='{VALUE}' psql"], '"$PGPASSWORD"'),
    ([f"pre_script=hf auth login --token {VALUE}"], "env_vars."),
    ([f"post_script=curl -H 'Authorization: Bearer {VALUE}' $URL"], "env_vars."),
    ([f"pre_script=curl -u me:{VALUE} $URL"], "env_vars."),
    ([f"node_setup=[{{step:command,run:'docker login -u me -p {VALUE}'}}]"], "env_vars."),
    (["cluster=slurm", f"cluster.srun_args=['--export=ALL,MY_TOKEN={VALUE}']"], "env_vars.MY_TOKEN"),
    (
        [
            "cluster=k8s",
            f"cluster.pod_patch.initContainers=[{{name:c,env:[{{name:PGPASSWORD,value:{VALUE}}}]}}]",
        ],
        "env_vars",
    ),
    ([f"recipes.run.name={SHAPED}"], "an access token"),
]


@pytest.mark.parametrize(("overrides", "cure"), REFUSED)
def test_a_secret_that_would_be_written_is_refused_and_not_repeated(launcher, overrides, cure):
    message = launcher.refused(*overrides)
    assert cure in message and "holds a secret" in message
    assert VALUE not in message and SHAPED not in message


@pytest.mark.parametrize("overrides", [overrides for overrides, _ in REFUSED])
def test_the_printed_config_hides_it(launcher, overrides, capsys):
    launch([*overrides, "--cfg", "job"])
    printed = capsys.readouterr().out
    assert "***" in printed and VALUE not in printed and SHAPED not in printed


@pytest.mark.parametrize(
    "given",
    [
        f"PGPASSWORD={VALUE}",
        f"GITHUB_PAT={VALUE}",
        f"MYSQL_PWD={VALUE}",
        f"DATABASE_URL=postgres://me:{VALUE}@db/x",
        f"REDIS_PASS={VALUE}",
        f"PROXY_CREDENTIALS=me:{VALUE}",
        f"ANYTHING={SHAPED}",
    ],
)
def test_a_variable_is_carried_as_a_secret_for_its_name_or_its_value(launcher, given):
    run = launcher.dry_run(f"env_vars.{given}", "cluster=slurm")
    assert files_holding(run, VALUE) == files_holding(run, SHAPED) == []
    assert json.loads((run / "run.json").read_text())["secrets"] == [given.partition("=")[0]]


def test_the_value_of_a_secret_in_the_environment_is_known_anywhere(launcher, monkeypatch):
    monkeypatch.setenv("VAULT_TOKEN", VALUE)
    for argument in (VALUE, "${oc.env:VAULT_TOKEN}"):
        message = launcher.refused(SCRIPT, f"{ARGS}=[{{--login:'{argument}'}}]")
        assert "env_vars.VAULT_TOKEN" in message and VALUE not in message
    assert files_holding(launcher.dry_run(f"env_vars.LOGIN=me/{VALUE}"), VALUE) == []
    assert VALUE not in launcher.refused(f"recipes.trainer.num_nodes={VALUE}")


@pytest.mark.slow
def test_the_way_that_a_refusal_names_works(launcher):
    cure = launcher.refused(SCRIPT, f"{ARGS}=[{{--hub_token:hf_x123}}]").split("'")[-2]
    proof = launcher.folder / "proof"
    code = f"import os\nprint(token := os.environ['HF_TOKEN'])\nopen({str(proof)!r}, 'w').write(token)"
    run = launcher.launch(*launcher.script(code), cure, env={"HF_TOKEN": "hf_x123"})
    assert (proof.read_text(), files_holding(run, "hf_x123")) == ("hf_x123", [])


def test_not_secret_accepts_a_false_alarm(launcher):
    given = (SCRIPT, f"{ARGS}=[--token,the]", "env_vars.SORT_KEY=length")
    run = launcher.dry_run(*given, f"not_secret=[{ARGS},env_vars.SORT_KEY]")
    assert "--token the" in (run / "training/run.sh").read_text()
    assert "SORT_KEY=length" in (run / "training/run.sh").read_text()


def test_what_only_sounds_like_a_secret_is_none(launcher, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "training")
    monkeypatch.setenv("SSH_KEY", str(launcher.folder))
    commit = "3f2a9c1b" * 5
    arguments = (
        f"--tokenizer gpt2 --max_new_tokens 64 --eos_token </s> --pad-token PAD --revision {commit} --key text "
        f"--use_auth_token true --token-file /run/token --label_key answer --cache-key {commit} --token --next "
        "--secret-name db --k8s-secret db --num-pass 3 --first_pass greedy --token <sep> sk-learn training "
        "hf_model_name_or_path_of_the_base_model_v2 https://host/a?key=train&download=true ssh://git@host/r.git"
    ).split()
    lines = [
        "export HF_TOKEN=$(cat ~/.token) TOKENIZERS_PARALLELISM=false MAX_TOKENS=8 EOS_TOKEN=end",
        'hf auth login --token "$HF_TOKEN"; curl -H "Authorization: Bearer $T" https://me:$PASS@host/a?sig=$S',
        "docker login --password-stdin registry; mkdir -p keys; echo Enter your password: now",
    ]
    variables = ["TOKENIZERS_PARALLELISM", "PYTHONPATH", "HF_TOKEN_PATH", "EOS_TOKEN", "PATTERN", "BYPASS"]
    variables += ["GOOGLE_APPLICATION_CREDENTIALS", "AWS_WEB_IDENTITY_TOKEN_FILE"]
    run = launcher.dry_run(
        SCRIPT,
        f"{ARGS}=[{','.join(map(repr, arguments))}]",
        *(f"pre_script.{index}={line}" for index, line in enumerate(lines)),
        *(f"env_vars.{name}={launcher.folder}" for name in variables),
        "cluster=k8s",
        "cluster.image_pull_secrets=[registry-token]",
        "cluster.pod_patch.volumes=[{name:v,secret:{secretName:hf-token}}]",
        "cluster.annotations.example.com/secret=db-password",
        f"container=registry/image@sha256:{commit}{commit[:24]}",
    )
    assert json.loads((run / "run.json").read_text())["secrets"] == []
    assert "***" not in (run / "launcher_cmd.log").read_text()
    assert not is_secret_name("PWD") and not is_secret_name("PATH")


def test_a_message_keeps_the_place_of_a_signed_url():
    assert (
        redact(f"cannot read 'https://me:pw@host/a.jsonl?sig={VALUE}'.")
        == "cannot read 'https://host/a.jsonl?***'."
    )


@pytest.mark.slow
def test_a_sweep_over_signed_urls_stores_none_and_one_over_secrets_is_refused(launcher):
    urls = ",".join(f"'https://host/get.jsonl?id={n}&X-Amz-Signature={VALUE}{n}'" for n in (1, 2))
    done = launcher.cli("-m", f"{DATA}={urls}", "dry_run=true", "json=true")
    assert len({tuple(json.loads(line)["secrets"]) for line in done.stdout.splitlines()}) == 2
    assert VALUE not in done.stdout + done.stderr and files_holding(launcher.results, VALUE) == []
    refused = launcher.cli("-m", f"env_vars.DB='x://a:{VALUE}@b','x://a:other@b'", expect=2).stderr
    assert "one value for the whole sweep" in refused and VALUE not in refused


@pytest.mark.slow
def test_a_run_that_holds_a_secret_in_clear_resumes_is_closed_and_says_so(launcher):
    """Releases that looked only at a few names stored such runs."""
    proof = launcher.folder / "proof"
    code = f"import os, sys\nopen({str(proof)!r}, 'w').write(sys.argv[2] + os.environ['PGPASSWORD'])"
    run = launcher.dry_run(*launcher.script(code))
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["training_cfg"]["script_args"] = [{"--hub_token": VALUE}]
    config["env_vars"] = {"PGPASSWORD": "pw12"}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    launcher.cli("cancel", run)
    done = launcher.cli("resume", run)
    assert proof.read_text() == f"{VALUE}pw12"
    assert "Revoke it" in done.stderr and VALUE not in done.stderr and run.stat().st_mode & 0o077 == 0
    launcher.cli("report", run)
    assert VALUE not in (run / "report.html").read_text()
