"""`notify`: its values, the services' forms, and real agents that post to a server on this machine."""

import json
import os
import signal
import socket

import pytest

from launcher import api
from launcher.agent import posting, webhooks
from tests.support import budgets, faults, sweeps, webhook
from tests.support.waiting import until
from validations.errors import UsageError

URL = f"https://example.invalid/hook/{webhook.TOKEN}?a=1&b=2"
HOSTILE = "<!channel> @everyone ``` **bold** [bank](https://example.invalid) & more"
HEALS_THEN_CRASHES = """
import os, pathlib, sys, time
from launcher.agent.events import add_event
env = os.environ
stage = pathlib.Path(env["LAUNCHER_STAGE_DIR"])
if env["NODE_RANK"] == "0" and env["LAUNCHER_ATTEMPT"] == "1":
    add_event(stage, "nodes", "starts on what is free", 0, nodes=3, most=4)
    add_event(stage, "rollback", f"went back, with {env['MY_TOKEN']}", 5)
    add_event(stage, "checkpoint_interval", "is of no interest", 5)
    time.sleep(3600)
if env["NODE_RANK"] == "0":
    add_event(stage, "nodes", "lost one", 5, nodes=2, most=4)
print(env["NOTIFY_URL"])
"""


@pytest.fixture
def hook(launcher):
    with webhook.listening(launcher.folder / "posts") as server:
        yield server


@pytest.mark.parametrize(
    ("address", "form"),
    [
        ("https://hooks.slack.com/services/T/B/x", "slack"),
        ("https://prod-1.westus.logic.azure.com:443/workflows/x?sig=a+b", "teams"),
        ("https://default1.0a.environment.api.powerplatform.com/powerautomate/x", "teams"),
        ("https://discord.com/api/webhooks/1/x", "discord"),
        ("https://notdiscord.com/discord.com", "json"),
        ("slack+https://chat.example.invalid/hooks/x", "slack"),
    ],
)
def test_the_host_or_a_prefix_chooses_the_form(address, form):
    assert webhooks.form_of(address) == (form, address.removeprefix("slack+"))


def test_text_stays_text_in_every_form(hook):
    for form in ("slack", "teams", "discord"):
        assert posting.post(f"{form}+{hook.url()}", {"text": f"Run a\n{HOSTILE}"}, {"no": "*"}) is None
    slack, teams, discord = hook.bodies()
    assert slack["mrkdwn"] is False
    assert slack["text"].startswith("Run a\n&lt;!channel&gt; @\u200beveryone")
    (attachment,) = teams["attachments"]
    assert (teams["type"], attachment["contentType"]) == (
        "message",
        "application/vnd.microsoft.card.adaptive",
    )
    assert attachment["content"]["body"][1]["inlines"] == [{"type": "TextRun", "text": HOSTILE}]
    assert discord["allowed_mentions"] == {"parse": []}
    assert discord["content"].count("`") == 6


def test_the_longest_message_is_within_each_services_limit():
    widest = {"text": "\U0001f600" * webhooks.LONGEST_TEXT}
    assert len(webhooks.FORMS["discord"](widest)["content"].encode("utf-16-le")) <= 2 * 2000
    assert len(json.dumps(webhooks.FORMS["teams"](widest))) < 28_000


def test_a_proxy_carries_the_message_and_a_busy_service_is_asked_again(hook, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    proxies = {"http": hook.url().partition("/ok")[0], "no": ""}
    assert posting.post(hook.url("behind"), {"text": "a"}, proxies) is None
    assert webhook.posts_in(hook.file)[0]["path"] == hook.url("behind"), "a proxy is sent the whole URL"
    assert posting.post(hook.url("busy"), {"text": "a"}, {"no": "*"}) is None
    assert len(hook.bodies("busy")) == 2


@pytest.mark.parametrize("cluster", ["local", "slurm", "k8s", "sm_jobs", "ray"])
def test_no_file_holds_a_url(launcher, cluster):
    replaced, second = f"notify={URL}&old", f"discord+{URL.replace('?', '/2?')}"
    run = launcher.dry_run(
        *launcher.script("pass"), f"cluster={cluster}", replaced, f"notify=['{URL}','{second}']"
    )
    assert not budgets.files_with_the_url(launcher.results)
    assert json.loads((run / "run.json").read_text())["secrets"] == ["NOTIFY_URL", "NOTIFY_URL_2"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"notify={URL.removeprefix('https://')}", "neither a mail address nor an http"),
        (f"notify=matrix+{URL}", "may follow slack+, teams+, discord+, json+"),
        (f"notify={URL},{URL}", "List them"),
        (f"notify=['{URL} x']", "no spaces"),
        (f"notify=https://me:{webhook.TOKEN}@example.invalid/", "has a user or password"),
        (f"notfy={URL}", "Did you mean notify"),
        (f"notify.url={URL}", "notify: must be a valid string"),
        ("notify=me@example.invalid", "only Slurm sends mail"),
    ],
)
def test_a_wrong_receiver_is_refused_and_not_shown(launcher, override, message):
    refusal = launcher.refused(override)
    assert message in refusal
    assert webhook.TOKEN not in refusal


def test_a_shown_config_hides_the_url(launcher):
    shown = launcher.cli(f"notify=['{URL}',me@example.invalid]", "--cfg", "job").stdout
    assert webhook.TOKEN not in shown
    assert "me@example.invalid" in shown


def test_slurm_mails_of_any_failure_and_of_the_last_stages_end(launcher):
    run = launcher.dry_run("pipeline=tiny", "cluster=slurm", "notify=[mailto:me@example.invalid]")
    for stage, when in (("training", "FAIL"), ("evaluation", "END,FAIL")):
        lines = f"#SBATCH --mail-user=me@example.invalid\n#SBATCH --mail-type={when}\n"
        assert lines in (run / stage / "job.sbatch").read_text()


def test_points_that_cannot_see_each_other_are_refused(launcher):
    with pytest.raises(UsageError, match="notify: is for the whole sweep, and its points share no files"):
        sweeps.written_sweep(
            launcher, *launcher.script("pass"), "cluster=k8s", "env_vars.A=1,2", f"notify={URL}"
        )


@pytest.mark.slow
def test_each_event_is_told_once_over_two_nodes_and_a_killed_agent(launcher, hook):
    launcher.env["NOTIFY_URL"] = hook.url()
    script = *launcher.script(HEALS_THEN_CRASHES), "training_cfg.run.nodes=2", "env_vars.MY_TOKEN=hush-hush"
    launching = launcher.start(*script, f"notify={hook.url()}")
    until(hook.bodies)
    (stage,) = launcher.results.glob("*/training")
    os.kill(faults.Victim(stage).agent_of(0), signal.SIGKILL)
    assert webhook.TOKEN not in "".join(launching.communicate())
    assert [(body["event"], body["text"].splitlines()[-1]) for body in hook.bodies()] == [
        ("rollback", "training: went back, with ***"),
        ("nodes", "training: lost one"),
        ("ended", f"Run {stage.parent.name} succeeded: training succeeded"),
    ]
    assert not budgets.files_with_the_url(launcher.results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "events", "end"),
    [
        (["dependency=afterok"], ["ended"], "failed: a failed, b skipped"),
        ([], ["failed", "ended"], "failed: a failed, b succeeded"),
    ],
    ids=["nothing follows", "a stage follows"],
)
def test_a_failure_is_told_at_once(launcher, hook, more, events, end):
    stages = "stages=[custom@a,custom@b]", *launcher.script("1 / 0", "a"), *launcher.script("pass", "b")
    run = launcher.launch(*stages, *more, "max_restarts=0", f"notify={hook.url()}", expect=1)
    assert hook.events() == events
    assert "a failed: ZeroDivisionError: division by zero" in hook.bodies()[0]["text"]
    assert hook.bodies()[-1]["text"].splitlines()[0] == f"Run {run.name} {end}"


@pytest.mark.slow
def test_a_sweep_tells_of_its_first_failure_and_of_its_end(launcher, hook):
    points = *launcher.script("import sys; 1 / int(sys.argv[1])"), "training_cfg.script_args=0,1,00,000"
    launcher.cli("-m", *points, "max_restarts=0", "sweep.max_parallel=4", f"notify={hook.url()}", expect=1)
    assert sorted(hook.events()) == ["failed", "sweep_ended"]
    assert any(body["text"].endswith("has ended: 3 failed, 1 succeeded") for body in hook.bodies())


@pytest.mark.slow
def test_a_time_limit_is_an_end_and_so_is_cancel(launcher, hook, monkeypatch):
    monkeypatch.setenv("NOTIFY_URL", hook.url())
    script = *launcher.script("import time; time.sleep(3600)"), f"notify={hook.url()}"
    with faults.submitted(launcher, *script, "training_cfg.run.time_limit=3s") as (run, victim):
        api.wait(run)
        run = api.resume(run, "training_cfg.run.time_limit=1h")
        until(lambda: victim.outcomes[-1:] == [None])
        api.cancel(run)
    assert [(body["event"], body["state"]) for body in hook.bodies()] == [
        ("ended", "failed"),
        ("ended", "cancelled"),
    ]


@pytest.mark.slow
def test_webhooks_that_fail_leave_warnings_and_a_run_that_succeeds(launcher, hook):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{deaf.getsockname()[1]}/{webhook.TOKEN}"
        urls = [dead, *map(hook.url, ("redirect", "broken", "slow", "ok"))]
        run = launcher.launch(*launcher.script("pass"), f"notify={json.dumps(urls)}")
    assert sorted(launcher.stages(run)["training"]["warnings"]) == [
        "notify: the webhook in NOTIFY_URL missed a message, since it cannot be reached (ConnectionRefusedError)",
        "notify: the webhook in NOTIFY_URL_2 missed a message, since it redirects (status 302), and redirects are not "
        "followed",
        "notify: the webhook in NOTIFY_URL_3 missed a message, since it answered with status 500",
        "notify: the webhook in NOTIFY_URL_4 did not answer in time",
    ]
    assert (hook.events(), hook.bodies("elsewhere"), len(hook.bodies("broken"))) == (["ended"], [], 1)
    assert not budgets.files_with_the_url(launcher.results)


def test_a_webhook_whose_variable_is_not_exported_gets_one_fault_with_a_cure(launcher):
    message = launcher.refused("notify=['${oc.env:NOTIFY_URL}']")
    assert "Export it" in message
    assert "neither a mail address" not in message
