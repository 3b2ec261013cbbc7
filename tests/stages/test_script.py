import base64
import functools
import http.server
import json
import subprocess
import threading

import pytest

from tests.support import awkward

TOKEN = "token-for-the-repository"


@pytest.fixture
def repository(launcher):
    """Its branch `main` has two commits, and `other` a third. Yields the folder and the commits."""
    folder = launcher.folder / "repo"
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    commits = []
    for word, branch in (("first", "main"), ("second", "main"), ("third", "other")):
        launcher.write("repo/src/train.py", f"print('version {word}')")
        for command in (["init"], ["checkout", "-B", branch], ["add", "."], ["commit", "-m", word]):
            subprocess.run([*git, *command, *["-q"] * (command[0] != "add")], check=True)
        commits.append(subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip())
    subprocess.run([*git, "update-server-info"], check=True)
    return folder, commits


FROM_GIT = ("training_cfg.entry_script=src/train.py", "training_cfg.launcher=python")


def test_a_script_comes_from_a_branch_or_a_commit(launcher, repository):
    folder, commits = repository
    source = (*FROM_GIT, f"git.repo_url_or_path={folder}")
    assert (
        "version first"
        in launcher.cli(*source, f"git.commit={commits[0]}", "training_cfg.run.nodes=2").stdout
    )
    run = launcher.dry_run(*source, "git.branch=main")
    subprocess.run(["git", "-C", folder, "branch", "-f", "main", "other"], check=True)
    assert "version second" in launcher.cli("submit", run).stdout
    assert "mean main?" in launcher.refused(*source, "git.branch=mian")
    assert "cannot be read" in launcher.refused(*FROM_GIT, "git.repo_url_or_path=nowhere")


def test_an_uncommitted_edit_is_refused_unless_a_commit_or_another_branch_is_named(launcher, repository):
    folder, commits = repository
    source = (*FROM_GIT, "git.repo_url_or_path=./repo", f"base_results_dir={folder}/results")
    launcher.write("repo/notes.txt", "no program")
    launcher.write("repo/results/earlier/training/code/train.py", "")
    assert launcher.plan(*source).jobs[0].code.commit == commits[2]

    launcher.write("repo/src/train.py", "print('edited')")
    launcher.write("repo/src/new module.py", "")
    for same in ((), ("git.branch=other",)):
        message = launcher.refused(*source, *same)
        assert "src/train.py, src/new module.py" in message and "git.commit=HEAD" in message
    assert launcher.plan(*source, "git.commit=HEAD").jobs[0].code.commit == commits[2]
    assert launcher.plan(*source, "git.branch=main").jobs[0].code.commit == commits[1]


def test_a_local_repository_is_mounted_into_a_slurm_container(launcher, repository):
    folder, _ = repository
    run = launcher.dry_run(*FROM_GIT, f"git.repo_url_or_path={folder}", "cluster=slurm", "container=image")
    assert f"{folder}:{folder}:ro" in (run / "training/job.sbatch").read_text()


class PrivateFiles(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if base64.b64decode(self.headers.get("Authorization", "").partition(" ")[2]).endswith(TOKEN.encode()):
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Basic")
        return self.end_headers()

    def log_message(self, *_):
        pass


def test_a_private_repository_takes_the_token_which_is_stored_nowhere(launcher, repository):
    handler = functools.partial(PrivateFiles, directory=repository[0] / ".git")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = (
            *FROM_GIT,
            f"git.repo_url_or_path=http://127.0.0.1:{server.server_port}/",
            "git.branch=other",
        )
        try:
            assert "git.token" in launcher.cli(*source, expect=2).stderr
            assert "version third" in launcher.cli(*source, f"git.token={TOKEN}").stdout
        finally:
            server.shutdown()
    assert [p for p in launcher.results.rglob("*") if p.is_file() and TOKEN.encode() in p.read_bytes()] == []


def test_a_shell_script_runs_once_a_node(launcher):
    script = launcher.write("job.sh", 'echo "node $NODE_RANK of $NNODES got $1"')
    output = launcher.cli(f"training_cfg.entry_script={script}", "training_cfg.script_args=a b").stdout
    assert "node 0 of 1 got a b" in output


def test_custom_takes_the_nearest_earlier_output(launcher):
    stages = "stages=[training,fine_tuning,custom]", "fine_tuning=tiny/default", "custom.takes=[model]"
    (taken,) = launcher.plan(*stages, *launcher.script("", "custom")).jobs[-1].inputs
    assert (taken.stage, taken.variable) == ("fine_tuning", "LAUNCHER_INPUT_MODEL")


def test_awkward_arguments_pass_through_torchrun(launcher):
    awkward.assert_arrived(launcher.launch(launcher.script(awkward.REPORTS)[0], *awkward.overrides()))


@pytest.mark.slow
def test_with_no_script_the_cluster_check_runs(launcher):
    done = launcher.cli("training_cfg.run.ntasks_per_node=2")
    assert "all-reduce verified on 2 ranks" in done.stdout
    (result,) = launcher.results.glob("cluster-check-*/training/output/cluster_check.json")
    assert json.loads(result.read_text())["bus_bandwidth_gb_per_second"] > 0


def test_a_script_that_cannot_run_as_meant_is_noticed_at_launch(launcher):
    entry = "training_cfg.entry_script="
    assert "Windows line ends" in launcher.refused(
        f"{entry}{launcher.write('a.sh', b'mkdir x' + bytes([13, 10]))}"
    )
    assert "is a notebook" in launcher.refused(f"{entry}{launcher.write('a.ipynb', '{}')}")
    [warning] = launcher.plan(*launcher.script("pass\nprint 'a'")).jobs[0].warnings
    assert "is not valid Python" in warning and "line 2" in warning
    assert "holds a null" in launcher.refused(*launcher.script(""), "training_cfg.script_args=[--from,null]")
    plan = launcher.plan(*launcher.script(""), "training_cfg.script_args=[--from,'null']")
    assert plan.jobs[0].command[-2:] == ("--from", "null")
