"""When a stage gets another attempt, and what `status` says when it does not."""

import json
import os

import pytest

from launcher.agent import checkpoints, saved_work
from launcher.agent.causes import cause_of
from launcher.agent.failure import explain
from launcher.agent.ledger import Ledger, SupersededError

KILLED = "local rank 1 was killed by signal 9"


def save(root, step):
    folder = checkpoints.folder_for(root, step)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights").write_text("1234")
    os.utime(folder / "weights", (2e9 + step, 2e9 + step))
    checkpoints.seal(folder, step)
    return folder


def attempts_allowed(folder, max_restarts, endings):
    """Each ending is an outcome, a reason, and the step that the attempt saved, if any."""
    ledger = Ledger(folder, max_restarts)
    ledger.open()
    for count, (outcome, reason, step) in enumerate(endings, 1):
        ledger.begin_attempt()
        if step:
            save(folder / "checkpoints", step)
        ledger.end_attempt(outcome, reason)
        if ledger.reason_to_give_up():
            return count
    return None


@pytest.mark.parametrize(
    ("max_restarts", "endings", "allowed"),
    [
        (0, [("interrupted", "", step) for step in range(1, 43)], None),
        (0, [("interrupted", "", step) for step in (1, None, None, 2, None, None, 3)], None),
        (0, [("interrupted", "", None)] * 9, 3),
        (3, [("interrupted", "", 7)] * 9, 5),
        (3, [("failed", "ValueError: x", step) for step in range(1, 9)], 4),
        (9, [("failed", f"rank {n}: torch.OutOfMemoryError: {n} GiB", None) for n in range(9)], 1),
        (9, [("failed", KILLED, None)] * 9, 3),
        (9, [("failed", reason, None) for reason in ("OSError: x", KILLED, "KeyError: y")], None),
        (9, [("failed", "ModuleNotFoundError: No module named 'x'", None)], 1),
        (4, [("lost", "node 1 was lost", None)] * 9, 5),
        (9, [("failed", "OSError: No space left on device", None)] * 9, 1),
        (9, [("failed", "OSError: No space left on device", step) for step in (4, None, None, None)], 3),
    ],
    ids=[
        *(
            "a week of time limits",
            "some early pre-emptions",
            "only early pre-emptions",
            "always starts afresh",
        ),
        *("crashes with progress", "out of memory", "killed", "different faults", "hopeless", "lost nodes"),
        *("a disk that is too small", "a disk that fills again and again"),
    ],
)
def test_how_many_attempts_a_stage_gets(tmp_path, max_restarts, endings, allowed):
    assert attempts_allowed(tmp_path, max_restarts, endings) == allowed


def test_an_agent_that_was_given_up_for_lost_cannot_write_the_record(tmp_path):
    old = Ledger(tmp_path, 3)
    old.open()
    old.begin_attempt()
    new = Ledger(tmp_path, 3)
    new.open()
    with pytest.raises(SupersededError):
        old.begin_attempt()
    assert [a["outcome"] for a in json.loads((tmp_path / "status.json").read_text())["attempts"]] == ["lost"]


NCCL = "torch.distributed.DistBackendError: NCCL error in: x.cpp:1\nncclSystemError: failed.\nLast error:\n"


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        (
            "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
            1,
            "out_of_memory",
        ),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", 1, "out_of_host_memory"),
        (
            "[rank0]:[E1 ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout: x",
            -6,
            "collective_timeout",
        ),
        ("OSError: You are trying to access a gated repo.", 1, "gated_model"),
        ("error: in bfloat16 the result keeps only 4% of what tuning changed", 1, "failed_check"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'a.csv'", 1, "missing_file"),
        ("OSError: [Errno 28] No space left on device", 1, "disk_full"),
        ("train.py: error: unrecognized arguments: --lr", 2, "wrong_program"),
        ("run.sh: line 9: module: command not found", 127, "missing_package"),
        ("step 7", -9, "killed"),
        ("  what():  CUDA error: uncorrectable ECC error encountered", -6, "hardware"),
        ("RuntimeError: Triton Error [CUDA]: out of memory", 1, "out_of_memory"),
        ("ray.exceptions.OutOfMemoryError: Task was killed", 1, "out_of_host_memory"),
        (f"{NCCL}Cuda failure 2 'out of memory'", 1, "out_of_memory"),
        (
            f"{NCCL}Error while creating shared memory segment /dev/shm/nccl-a (size 9)",
            1,
            "out_of_shared_memory",
        ),
        (f"{NCCL}socketStartConnect: Connect failed", 1, "collective_timeout"),
        ("error: 401. Repository Not Found. If it is a private or gated repo, log in", 1, "not_found"),
        ("ZeroDivisionError: division by zero", 1, "error"),
    ],
)
def test_a_failure_is_given_its_cause(line, status, cause):
    assert cause_of(explain(["noise", *line.splitlines()], status).reason).name == cause


def test_the_excerpt_of_a_deep_traceback_keeps_the_users_frame():
    own = ['  File "/run/code/train.py", line 9, in <module>', "    model(batch)"]
    theirs = ['  File "/venv/lib/python3.11/site-packages/torch/a.py", line 1, in f', "    f()"]
    lines = explain(["Traceback (most recent call last):", *own, *theirs * 20, "ValueError: no"], 1).lines
    assert (lines[:2], lines[-1], len(lines)) == (own, "ValueError: no", 12)


def test_a_script_resumes_from_the_newest_whole_checkpoint(tmp_path):
    warnings = []
    save(tmp_path, 99)
    (save(tmp_path, 990) / "weights").write_text("4321")
    for name in ("989", "1000", "final"):
        (tmp_path / f"checkpoint-{name}").mkdir()
    assert saved_work.resume_point(tmp_path, warnings.append).name == "checkpoint-99"
    assert "checkpoint-990 is damaged" in warnings[0]
    (tmp_path / "checkpoint-989/trainer_state.json").write_text('{"global_step": 989}')
    (tmp_path / "checkpoint-1000/trainer_state.json").write_text('{"global_st')
    assert saved_work.resume_point(tmp_path, warnings.append).name == "checkpoint-989"
