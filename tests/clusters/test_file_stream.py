"""Copying a folder through a far end that is a plain process, and whose stream can be cut."""

import os
import random
import subprocess
import sys

import pytest

from launcher.bootstrap import file_stream

MIB = 2**20


class FarEnd:
    def __init__(self, folder):
        self.source, self.target = folder / "there", folder / "here"
        (self.source / "output").mkdir(parents=True)
        self.cuts, self.sent = [], []

    def __call__(self, arguments, request):
        command = [sys.executable, "-IS", file_stream.__file__, *arguments]
        output = subprocess.run(command, input=request, capture_output=True, check=True).stdout
        if arguments[0] == "send":
            output = output[: self.cuts.pop(0) if self.cuts else None]
            self.sent.append(len(output))
        return [output]

    def fetch(self):
        return file_stream.Download(self, str(self.source), ["output", "absent"], self.target).run()


@pytest.fixture
def far(tmp_path):
    return FarEnd(tmp_path)


def test_a_later_fetch_goes_on_from_the_cut_unless_the_file_has_changed(far):
    for seed, left in ((1, MIB), (2, 3 * MIB)):
        (file := far.source / "output/weights").write_bytes(data := random.Random(seed).randbytes(3 * MIB))
        os.utime(file, (seed, seed))
        far.cuts = [2 * MIB, 0, 5, 20]
        with pytest.raises(file_stream.CutError):
            far.fetch()
        if seed == 2:
            file.write_bytes(data := data[::-1])
        assert far.fetch() == {}
        assert (far.target / "output/weights").read_bytes() == data
        assert far.sent[-1] == pytest.approx(left, abs=1000)
    count = len(far.sent)
    far.fetch()
    assert (len(far.sent), os.listdir(far.target)) == (count, ["output"])


def test_what_cannot_be_fetched_is_named_and_the_rest_arrives(far):
    output = far.source / "output"
    for name in ("blocked/file", "empty", "x" * 255):
        (output / name).parent.mkdir(exist_ok=True)
        (output / name).touch()
    (far.target / "output").mkdir(parents=True)
    (far.target / "output/blocked").touch()
    os.mkfifo(output / "pipe")
    for name, target in {"loop": "..", "self": "self", "disk": "/usr", "dangling": "nothing"}.items():
        (output / name).symlink_to(target)
    assert far.fetch() == {
        "output/blocked/file": "it cannot be written here: File exists",
        "output/dangling": "a link to nothing, No such file or directory",
        "output/disk": "a link to /usr, a folder elsewhere",
        "output/loop": "a link to .., which holds the link itself",
        "output/pipe": "neither a file nor a folder",
        "output/self": "a link to self, Too many levels of symbolic links",
    }
    assert sorted(os.listdir(far.target / "output")) == ["blocked", "empty", "x" * 255]
