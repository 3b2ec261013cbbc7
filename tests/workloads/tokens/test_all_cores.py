"""Tokenizing gives the same on any number of cores."""

import itertools
import json
import os
import signal
import time
from functools import partial

import pytest

from launcher.settings.data_source import DataSource, Reading
from launcher.workloads import forked
from launcher.workloads.cores import usable_cores
from launcher.workloads.data.account import Account
from launcher.workloads.data.records import Records
from launcher.workloads.data.shapes import as_example, as_pair
from launcher.workloads.data.shards import find_shards
from launcher.workloads.data.tokenizer import train_tokenizer
from launcher.workloads.data_preparation import useful_workers
from launcher.workloads.stage_run import WorkloadError


@pytest.fixture
def forks_at_once(monkeypatch):
    monkeypatch.setattr(forked, "SECONDS_ALONE", 0)


def slow_pid(_):
    time.sleep(0.02)
    return os.getpid()


def test_short_work_starts_no_process():
    assert {pid for _, pid in forked.forked_map(slow_pid, range(3), 4)} == {os.getpid()}


def test_long_work_takes_the_cores_reads_little_ahead_and_leaves_no_process(forks_at_once):
    numbers, gate, pids = itertools.count(), time.monotonic() + 0.5, set()

    def work(number):
        time.sleep(max(0, gate - time.monotonic()) if number else 0)
        return os.getpid()

    results = forked.forked_map(work, numbers, 3)
    for expected, (number, pid) in zip(range(20), results, strict=False):
        assert number == expected
        pids.add(pid)
    results.close()

    assert next(numbers) <= 20 + 3
    assert len(workers := pids - {os.getpid()}) == 3
    assert not any(os.path.exists(f"/proc/{pid}") for pid in workers)


def test_the_batch_of_a_killed_worker_is_done_again(forks_at_once):
    parent = os.getpid()

    def work(number):
        if number == 4 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return -number

    assert list(forked.forked_map(work, range(12), 2)) == [(n, -n) for n in range(12)]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores(launcher, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    for name, text in files.items():
        launcher.write(f"sys/fs/cgroup/{name}", text)
    assert usable_cores(launcher.folder) == cores


@pytest.mark.parametrize(("megabytes", "workers"), [([9] * 12, 8), ([90, 1, 1, 1], 1), ([0.1] * 4, 1)])
def test_data_preparation_leaves_the_cores_to_a_file_that_outweighs_the_rest(launcher, megabytes, workers):
    for number, size in enumerate(megabytes):
        os.truncate(launcher.write(f"data/{number}.txt", ""), int(size * 2**20))
    assert useful_workers(find_shards(str(launcher.folder / "data"), Reading(), "train"), 8) == workers


@pytest.fixture
def tokenize(tmp_path, monkeypatch, forks_at_once):
    """Returns the tokens, the account and the formats, from that many cores or from the plain loop."""
    from launcher.workloads.models import Kind, load_tokenizer
    from launcher.workloads.tokens import all_cores
    from launcher.workloads.tokens.examples import Encoder
    from launcher.workloads.tokens.feedback import tokenized_pairs
    from launcher.workloads.tokens.prompting import Prompting

    # The tokenizer's threads are running when the workers are forked.
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    monkeypatch.setattr(all_cores, "_MOST_RECORDS", 7)
    tokenizer = load_tokenizer(train_tokenizer(["one two three"] * 9, 280, tmp_path / "tokenizer"))

    def tokenize(lines, cores, *, pairs=False, skips=True):
        (file := tmp_path / "data.jsonl").write_text("\n".join(lines))
        source = DataSource(train_dir=str(file), skip_broken_lines=skips, val_share=0.2)
        records = Records.open(source, shape=partial(as_pair, as_chat=False) if pairs else as_example)
        account, prompting = Account(), Prompting.of(tokenizer)
        encoder = Encoder(prompting, Kind.CAUSAL, 32, concatenate=True)

        def each_pair(entries, account):
            return tokenized_pairs(entries, prompting, 32, account)

        monkeypatch.setattr(all_cores, "usable_cores", lambda: cores)
        work = each_pair if pairs else encoder.in_arrays if cores else encoder.tokenized
        spread = partial(all_cores.on_all_cores, work, prompting=prompting) if cores else work
        found = spread(records.entries(account), account)
        tokens = list(found if pairs else encoder.joined(found))
        tokens = [(entry, {name: list(row) for name, row in rows.items()}) for entry, rows in tokens]
        return tokens, account.saved(), prompting.used

    return tokenize


def example_line(n):
    words = "one two " * (n % 23)
    chat = [{"role": "user", "content": f"{n}"}, {"role": "assistant", "content": words}]
    record = {"text": f"{words}{n}"} if n % 2 else {"prompt": f"{n}", "completion": words}
    return "{broken" if n % 50 == 49 else json.dumps({"messages": chat} if n == 120 else record)


def pair_line(n):
    pair = {"prompt": f"{n}", "chosen": " one two" * (n % 23), "rejected": " one two"}
    return "{broken" if n % 50 == 49 else json.dumps(pair)


@pytest.mark.slow
@pytest.mark.parametrize("line", [example_line, pair_line])
def test_tokens_order_account_and_formats_are_those_of_one_core(tokenize, line):
    lines = [line(n) for n in range(150)]
    plain, one, three = (tokenize(lines, cores, pairs=line is pair_line) for cores in (0, 1, 3))

    assert one == three
    for found in (plain, three):
        found[1]["reasons"].sort(key=str)
    assert plain == three
    assert three[1]["cut"] > 0
    assert three[1]["dropped"] > 3
    assert three[2] == ({"plain"} if line is pair_line else {"plain", "chat"})


@pytest.mark.slow
@pytest.mark.parametrize("cores", [1, 3])
def test_the_first_error_in_the_file_is_the_one_raised(tokenize, cores):
    lines = [json.dumps({"text": f"one {n}"}) for n in range(200)]
    labelled = json.dumps({"text": "one", "label": "a"})
    with pytest.raises(WorkloadError, match="some records have a label"):
        tokenize([*lines, labelled, *lines[:8], "{broken"], cores, skips=False)
    with pytest.raises(WorkloadError, match="line 201"):
        tokenize([*lines, "{broken", labelled], cores, skips=False)
