import errno
import fcntl
import os

import pytest

from launcher import api
from launcher.runs import locks
from tests.support.sweeps import written_sweep


def test_a_sweep_is_submitted_by_one_process_at_a_time(launcher):
    sweep = written_sweep(launcher, *launcher.script(""), "env_vars.N=1,2")
    with locks.acquire(sweep.folder / "submit.lock"):
        with pytest.raises(api.UsageError, match="another process is submitting"):
            api.submit(sweep)
        with pytest.raises(TimeoutError):
            api.wait(sweep, timeout=0)
    with pytest.raises(api.UsageError, match="have not been submitted"):
        api.wait(sweep)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_holds_nobody_up(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    with locks.acquire(tmp_path / "a.lock"), locks.acquire(tmp_path / "a.lock", blocking=False) as second:
        assert not second.closed


@pytest.mark.parametrize("umask", [0o077, 0o007])
def test_a_lock_file_follows_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        locks.acquire(tmp_path / "a.lock").close()
    finally:
        os.umask(before)
    assert (tmp_path / "a.lock").stat().st_mode & 0o777 == 0o666 & ~umask
