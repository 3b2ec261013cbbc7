"""Which failures count as healed, and what later attempts then run with."""

import json

import pytest
import yaml

from launcher.agent import contract, healing
from launcher.agent.causes import OF_MEMORY, cause_of
from launcher.agent.files import write_json
from launcher.agent.ledger import Ledger
from launcher.runs.run import Run
from launcher.runs.status import StageStatus, State
from launcher.settings.training import TrainingSettings
from launcher.verbs.more_room import more_room
from launcher.workloads.stage_run import StageRun

GPU = "rank 1: torch.OutOfMemoryError: CUDA out of memory"
HOST = "RuntimeError: DefaultCPUAllocator: can't allocate memory"
KILLED = "local rank 1 was killed by signal 9"


def fail(folder, reason, **note):
    """One more attempt, by a new agent that may not restart. Returns why it gives up."""
    ledger = Ledger(folder, 0)
    ledger.open()
    number = ledger.begin_attempt()
    if note:
        write_json(folder / healing.NOTE_FILE, {"attempt": number, **note})
    ledger.end_attempt("failed", reason)
    ledger.note_reason(reason)
    return ledger.reason_to_give_up()


def test_healing_uses_up_no_restart_and_its_limits_outlast_a_resume(tmp_path):
    assert fail(tmp_path, GPU, causes=OF_MEMORY, smaller={"at_once": 4}) is None
    assert fail(tmp_path, "training has diverged", rolled_back=True) is None
    assert fail(tmp_path, HOST, causes=OF_MEMORY, smaller={"at_once": 2}) is None
    # The note is that of the attempt before.
    assert fail(tmp_path, GPU) == "a restart would need as much memory"

    write_json(tmp_path / "job.json", {"round": 1})
    assert healing.variables(Ledger(tmp_path, 0).attempts) == {healing.LIMITS: '{"at_once": 2}'}
    assert fail(tmp_path, GPU, causes=OF_MEMORY, smaller={"at_once": 2}) == healing.NOTHING_LEFT


@pytest.mark.parametrize(
    ("reason", "note", "why"),
    [
        (GPU, {"causes": OF_MEMORY, "smaller": None}, healing.NOTHING_LEFT),
        (GPU, {"causes": OF_MEMORY, "refusal": "it is fail"}, "it is fail"),
        (HOST, {"causes": OF_MEMORY[:1], "smaller": {"at_once": 1}}, "a restart would need as much memory"),
        (KILLED, {"causes": OF_MEMORY, "smaller": {"at_once": 1}}, "no restart is left"),
    ],
    ids=["nothing left", "told to fail", "the host's, beside a GPU", "killed by somebody"],
)
def test_what_shrinking_cannot_help_is_not_healed(tmp_path, reason, note, why):
    assert fail(tmp_path, reason, **note) == why


@pytest.mark.parametrize(
    ("group", "file"),
    [
        ("0::/job", "sys/fs/cgroup/job/memory.events"),
        ("4:memory:/pod", "sys/fs/cgroup/memory/memory.oom_control"),
        ("0::/", "proc/vmstat"),
    ],
)
def test_a_kill_is_for_want_of_memory_only_if_the_kernel_has_counted_one(tmp_path, group, file):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def cause(reason):
        return cause_of(kills.explaining({"failure": {"reason": reason}})["failure"]["reason"]).name

    write("proc/self/cgroup", f"{group}\n")
    write(file, "oom_kill_disable 0\noom_kill 3\n")
    kills = healing.KernelKills(tmp_path)
    assert cause(KILLED) == "killed"
    write(file, "oom_kill_disable 0\noom_kill 4\n")
    assert (cause(KILLED), cause("KeyError: x")) == ("out_of_host_memory", "error")


def test_limits_keep_the_global_batch_on_fewer_nodes_and_lapse_with_another_plan(launcher, monkeypatch):
    batch = ("recipes.model.train_batch_size=6", "recipes.trainer.num_nodes=2-4")
    stage = launcher.dry_run("cluster=slurm", "instance_type=cpu", *batch) / "training"
    monkeypatch.setenv(contract.STAGE_DIR, str(stage))

    def layout(nodes):
        monkeypatch.setenv("NNODES", str(nodes))
        settings = StageRun.load(TrainingSettings).settings
        return settings.model.train_batch_size, settings.trainer.accumulate_grad_batches

    limits = {"basis": StageRun.load(TrainingSettings).limits.basis, "at_once": 3}
    monkeypatch.setenv(healing.LIMITS, json.dumps(limits))
    assert [layout(nodes) for nodes in (4, 3, 2)] == [(3, 2), (2, 4), (3, 4)]

    config = yaml.safe_load((stage / "config.yaml").read_text())
    config["model"]["max_context_width"] = 32
    (stage / "config.yaml").write_text(yaml.safe_dump(config))
    assert layout(4) == (6, 1)


def test_with_nothing_left_the_suggestions_are_roomier_than_what_has_failed(launcher):
    recipe = ("recipes=llama/7b_finetune", "cluster=slurm", "instance_type=p4d.24xlarge")
    run = Run.open(launcher.dry_run(*recipe))

    def lines(gave_up):
        return more_room(run, StageStatus("training", State.FAILED, GPU, 3, gave_up=gave_up))

    assert lines("no restart is left") == []
    _, here, *others = lines(healing.NOTHING_LEFT)
    assert "recipes.trainer.num_nodes=" in here
    assert any("instance_type=" in line for line in others)
    for line in (here, *others):
        launcher.plan(*recipe[: 2 if "instance_type" in line else 3], *line.split())
