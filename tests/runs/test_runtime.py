"""The packed runtime is kept between launches, and never outlives an edit."""

import os
import shutil
import subprocess
import sys
import zipfile

from tests.support.driver import ROOT

PACKS = "from launcher.runs.runtime import runtime_archive; open('out.zip', 'wb').write(runtime_archive())"


def test_an_edit_reaches_the_next_run_even_at_the_same_size_and_time(tmp_path):
    for name in ("launcher", "validations"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "constraints.txt", tmp_path)
    file = tmp_path / "launcher/agent/note.txt"
    for text in ("one", "two"):
        file.write_text(text)
        os.utime(file, (1, 1))
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
        subprocess.run([sys.executable, "-c", PACKS], cwd=tmp_path, env=environment, check=True)
        with zipfile.ZipFile(tmp_path / "out.zip") as archive:
            assert archive.read("launcher/agent/note.txt").decode() == text
        (kept,) = tmp_path.glob("launcher/runs/__pycache__/runtime-*.zip")
        assert kept.read_bytes() == (tmp_path / "out.zip").read_bytes()
