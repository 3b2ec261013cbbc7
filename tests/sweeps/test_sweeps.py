import json
import os
import shutil
from pathlib import Path

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from launcher.config.compose import Collection
from launcher.config.grid import Grid
from launcher.config.resolvers import register_resolvers
from launcher.verbs.launching import Drafter
from tests.support import awkward
from tests.support.testbeds import slurm_cluster
from tests.support.waiting import until
from validations.types import unspell

FILES = {
    "config": "defaults: [{shape: small}, {optimizer: adam}, _self_]\nseed: 1\nwords: [a]\n"
    "total: ${multiply:${shape.width},${seed}}\nlabel: ${optimizer.name}-${seed}\n",
    "shape/small": "width: 2\nextra: {depth: 1, kind: plain}\n",
    "shape/large": "defaults: [small, _self_]\nwidth: 64\nextra: {depth: 9}\n",
    "optimizer/adam": "name: adam\nlr: 0.5\n",
    "optimizer/sgd": "name: sgd\nlr: ${divide_ceil:${shape.width},3}\n",
}
AXES = [
    ["shape=small,large", "shape=large"],
    ["optimizer=adam,sgd", "optimizer=choice(sgd,adam)"],
    ["seed=range(1,4)", "seed=range(9,1,-4)", "seed=sort(5,3)", "seed=7"],
    ["optimizer.lr=1e-3,0.25", "optimizer.lr=range(0,1,0.4)", "optimizer.lr=${seed},null"],
    ["words=[x,y],[],['a,b',2]", "words=[k\\,l,true]"],
    ["shape.extra={depth:3},{kind:odd}", "shape.extra.kind='x y',z", "~shape.extra.kind"],
    ["+new.key=true,false"],
]

COUNTS_ITS_PEERS = """
import os, pathlib, sys, time
board = pathlib.Path(os.environ["BOARD"])
(board / f"running-{sys.argv[1]}").touch()
print("peers", len(list(board.glob("running-*"))))
while not (board / "gate").exists():
    time.sleep(0.02)
(board / f"running-{sys.argv[1]}").unlink()
sys.exit(sys.argv[1] == "bad")
"""


def sweep(launcher, *overrides, **options):
    lines = launcher.cli("-m", *overrides, "json=true", **options).stdout.splitlines()
    points = [json.loads(line) for line in lines]
    return Path(points[0]["sweep_dir"]), points


def counting(launcher, values):
    board = launcher.write("board/empty", "").parent
    arguments = f"training_cfg.script_args={values}"
    return board, (*launcher.script(COUNTS_ITS_PEERS), f"env_vars.BOARD={board}", arguments, "max_restarts=0")


def most_peers(launcher):
    logs = launcher.results.glob("*/training/logs/node-0.log")
    return max(int(log.read_text().split("peers ")[1].split()[0]) for log in logs)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.yaml").write_text(text)
    return folder


@pytest.mark.slow
@settings(max_examples=12, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.lists(st.sampled_from(AXES), min_size=1, max_size=3, unique_by=id), st.data())
def test_each_point_equals_hydras_own(folder, axes, data):
    register_resolvers()
    arguments = [data.draw(st.sampled_from(axis)) for axis in axes]
    (theirs,) = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(arguments), None)
    collection = Collection(folder)
    drafter = Drafter(collection)
    for point, overrides in zip(Grid.of(arguments, collection).points(), theirs, strict=True):
        draft = drafter.draft(point)
        draft.resolve()
        ours = {key: value for key, value in unspell(draft.tree).items() if key not in ("cluster", "recipes")}
        with initialize_config_dir(str(folder), version_base="1.3"):
            assert ours == OmegaConf.to_container(compose("config", overrides), resolve=True)


def test_a_run_is_written_for_each_point_and_common_stages_once(launcher):
    varied = "recipes.model.optim.lr=1e-3,3e-3", "recipes.trainer.num_nodes=range(1,3)"
    folder, points = sweep(launcher, "pipeline=tiny", "cluster=slurm", *varied, "dry_run=true")
    configs = [yaml.safe_load(Path(point["run_dir"], "training/config.yaml").read_text()) for point in points]
    assert [(c["model"]["optim"]["lr"], c["trainer"]["num_nodes"]) for c in configs] == [
        (lr, nodes) for lr in (1e-3, 3e-3) for nodes in (1, 2)
    ]
    assert len(list(launcher.results.glob("*/data_preparation"))) == 1
    assert len(list(folder.glob("arrays/*/training.sbatch"))) == 2
    assert "recipes.model.optim.lr=3e-3 " in Path(points[-1]["run_dir"], "launcher_cmd.log").read_text()
    assert launcher.status("tiny")["sweep_dir"] == str(folder)
    awkward.shellcheck(folder, folder / "arrays")


def test_groups_and_text_are_swept_as_typed(launcher):
    _, points = sweep(
        launcher, "recipes=glob(tiny/pre*)", "env_vars.A=1.10,'a,b',語", "env_vars.B=$(x),y", "--dry-run"
    )
    envs = [yaml.safe_load(Path(point["run_dir"], "config.yaml").read_text())["env_vars"] for point in points]
    assert envs == [{"A": value, "B": "$(x),y"} for value in ("1.10", "a,b", "語")]


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["recipes.trainer.num_nodes=1,0", "max_restarts=1,2"], "num_nodes=0 max_restarts=1 and 1 more"),
        (["max_restarts=range(0,1000000000000)"], "may have 10,000 points"),
        (["max_restarts=range(0,101)", "recipes.model.seed=range(0,100)"], "101 for max_restarts x 100"),
        (["max_restarts=range(3,3)"], "no value"),
        (["recipes.model.optim.lr=interval(0,1)"], "range(start,stop,step)"),
        (["env_vars.A_TOKEN=abc,def"], "one value for the whole sweep"),
    ],
)
def test_one_bad_point_keeps_all_from_being_written(launcher, overrides, said):
    assert said in launcher.cli("-m", *overrides, expect=2).stderr
    assert not launcher.results.exists()


def test_points_run_here_under_the_cap(launcher):
    board, overrides = counting(launcher, "a,bad,c")
    process = launcher.start("-m", *overrides, "sweep.max_parallel=2")
    until(lambda: len(list(board.glob("running-*"))) == 2)
    assert [point["state"] for point in launcher.status("script")["points"]] == [
        "running",
        "running",
        "pending",
    ]
    waiter = launcher.start("wait", "script", "--json")
    (board / "gate").touch()
    assert (process.wait(), waiter.wait(), most_peers(launcher)) == (1, 1, 2)
    states = [point["state"] for point in json.loads(waiter.stdout.read())["points"]]
    assert states == ["succeeded", "failed", "succeeded"]


def test_cancel_ends_running_and_waiting_points(launcher):
    board, overrides = counting(launcher, "a,b,c")
    process = launcher.start("-m", *overrides)
    until(lambda: list(board.glob("running-*")))
    launcher.cli("cancel", "script")
    assert process.wait() == 1
    assert [point["state"] for point in launcher.status("script")["points"]] == ["cancelled"] * 3


@pytest.mark.cluster
@pytest.mark.parametrize("cluster", ["local", "slurm"])
def test_points_take_the_output_of_the_shared_stage(launcher, slurm, cluster):
    stages = "stages=[data_preparation,custom]", "data_preparation=generic/tiny", "custom.takes=dataset"
    script = launcher.script(
        "import os; assert 'dataset.json' in os.listdir(os.environ['LAUNCHER_INPUT_DATASET'])", "custom"
    )
    folder, points = sweep(launcher, *stages, *script, "custom.script_args=a,b", f"cluster={cluster}")
    launcher.cli("wait", folder)
    made = {Path(point["run_dir"], "data_preparation").resolve() for point in points}
    assert made == {Path(points[0]["shared_run_dir"], "data_preparation")}


@pytest.mark.cluster
def test_arrays_keep_to_the_sites_limit_and_the_cap(launcher):
    board, overrides = counting(launcher, "a,b,c,d,bad")
    with slurm_cluster("MaxArraySize=3"):
        folder, points = sweep(launcher, *overrides, "cluster=slurm", "sweep.max_parallel=2")
        ids = [point["stages"][0]["job_id"].split("_") for point in points]
        assert ([task for _, task in ids], len({array for array, _ in ids})) == (list("01201"), 2)
        until(lambda: len(list(board.glob("running-*"))) == 2)
        launcher.cli("cancel", points[2]["run_dir"])
        (board / "gate").touch()
        launcher.cli("wait", folder, expect=1)
        states = [point["state"] for point in launcher.status(folder)["points"]]
    assert (states, most_peers(launcher)) == (
        ["succeeded", "succeeded", "cancelled", "succeeded", "failed"],
        2,
    )


@pytest.mark.cluster
def test_status_and_cancel_of_a_thousand_points_call_slurm_a_fixed_number_of_times(launcher, slurm):
    _, overrides = counting(launcher, "range(0,1000)")
    folder, _ = sweep(launcher, *overrides, "cluster=slurm", "sweep.max_parallel=1")
    calls = launcher.folder / "calls"
    for tool in ("squeue", "sacct", "scontrol", "scancel"):
        launcher.write(
            f"bin/{tool}", f'#!/bin/sh\necho {tool} >>{calls}\nexec {shutil.which(tool)} "$@"'
        ).chmod(0o755)
    counted = {"PATH": f"{launcher.folder}/bin:{os.environ['PATH']}"}
    points = json.loads(launcher.cli("status", folder, "--json", env=counted).stdout)["points"]
    assert (calls.read_text(), sum(point["state"] == "pending" for point in points) >= 999) == (
        "squeue\n",
        True,
    )
    launcher.cli("cancel", folder, env=counted)
    # A point that is at work by now gets a scancel of its own, after its last checkpoint.
    # Then `cancel` looks twice a second, for at most 40 seconds, whether that job has ended.
    assert calls.read_text().count("scancel") <= 2 and len(calls.read_text().split()) <= 170
    launcher.cli("wait", folder, expect=1)
    assert {point["state"] for point in launcher.status(folder)["points"]} == {"cancelled"}
    assert slurm.run("squeue", "--noheader") == ""
