import os
import pty
import select
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from launcher.cli.main import main
from launcher.cli.registry import VERBS
from launcher.reference.completions import completions
from tests.support.driver import ROOT
from tests.support.testbeds import unavailable
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("stat", ["status "]),
        ("recipes=tiny/pretr", ["recipes=tiny/pretrain "]),
        ("cluster=sl", ["cluster=slurm "]),
        ("+recipes.trainer.num_", ["+recipes.trainer.num_nodes="]),
        ("doctor recipes.model.opt", ["recipes.model.optim."]),
        ("recipes.model.strategy=f", ["recipes.model.strategy=fsdp "]),
        ("stages=[evaluation@before] bef", ["before.", "before="]),
        ("stages=[evaluation@before] before=llama/mm", ["before=llama/mmlu "]),
        ("stages=[evaluation@before] before=llama/mmlu before.ta", ["before.tasks="]),
        ("training@x=tiny/pretr", ["training@x=tiny/pretrain "]),
        ("dry_run=", ["dry_run=false ", "dry_run=true "]),
        ("cluster=slurm cluster.par", ["cluster.partition="]),
        ("cluster=k8s cluster.par", []),
        ("stages=[training,eva", ["stages=[training,evaluation"]),
        ("instance_type=p5.48", ["instance_type=p5.48xlarge "]),
        ("--dry", ["--dry-run "]),
        ("--config-dir ", []),
        ("env_vars.A='x y", []),
        ("nothing.at.all=", []),
    ],
)
def test_what_can_follow(line, expected):
    assert completions(line, VERBS.names()) == expected


def test_runs_and_the_users_own_configs_are_offered(launcher):
    run = launcher.dry_run()
    launcher.write("mine/recipes/team/a.yaml", "")
    launcher.write("mine/recipes/team/b; c.yaml", "")
    with chdir(launcher.folder):
        assert completions("status ti", VERBS.names()) == [f"{run.name} "]
        assert completions("--config-dir mine recipes=team", VERBS.names()) == ["recipes=team/a "]


def test_a_wrong_call_is_refused(capsys):
    assert (main(["-sc"]), main(["-sc", "install=csh"])) == (2, 2)
    assert "zsh" in capsys.readouterr().err


SHELLS = {
    "bash": (["--norc", "-i"], 'eval "$(python main.py -sc install=bash)"'),
    "zsh": (["-f", "-i"], 'autoload -Uz compinit; compinit -u -D; eval "$(python main.py completion zsh)"'),
}


def environment(shell, home):
    if not shutil.which(shell):
        unavailable(f"{shell} is not installed")
    (home / "main.py").symlink_to(ROOT / "main.py")
    return {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(home), "TERM": "dumb"}


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_in_a_real_shell(shell, tmp_path):
    flags, install = SHELLS[shell]
    env, (ours, theirs) = environment(shell, tmp_path), pty.openpty()
    (tmp_path / "other.py").write_text("open('was_run', 'w')")
    (tmp_path / "train_it.py").touch()
    # Ctrl-A goes to the line's start, to turn the completed line into a command that saves it.
    lines = [
        "python main.py clust\t=sl\trecipes.trainer.num_\t2 training_cfg.entry_script=train_\t",
        "python other.py train_\t",
    ]
    keys = f"bindkey -e 2>/dev/null; {install}\n" + "".join(f"{line}\x01echo >>typed \n" for line in lines)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen([shell, *flags], cwd=tmp_path, env=env, start_new_session=True, **streams)

    def typed():
        while select.select([ours], [], [], 0)[0]:
            os.read(ours, 65536)
        saved = (tmp_path / "typed").read_text().splitlines() if (tmp_path / "typed").exists() else []
        return saved if len(saved) == 2 else None

    try:
        os.write(ours, keys.encode())
        assert until(typed) == [
            "python main.py cluster=slurm recipes.trainer.num_nodes=2 training_cfg.entry_script=train_it.py",
            "python other.py train_it.py",
        ]
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
    assert not (tmp_path / "was_run").exists()


@pytest.mark.slow
def test_fish_completes(tmp_path):
    script = "python main.py -sc install=fish | source; complete --do-complete 'python main.py cluster=sl'"
    done = subprocess.run(
        ["fish", "-c", script],
        cwd=tmp_path,
        env=environment("fish", tmp_path),
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["cluster=slurm"], done.stderr
