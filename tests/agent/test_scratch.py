"""A program's temporary folder lies where the user says, and goes with the attempt."""

KILLED = """
import os
from launcher.agent import scratch

(scratch.new_folder() / "weights").write_text("x")
os.rename(os.environ["TMPDIR"] + "/before", os.environ["TMPDIR"] + f"/{len(os.listdir(os.environ['TMPDIR']))}")
os.kill(os.getpid(), 9)
"""


def test_it_is_removed_after_a_kill(launcher):
    temporary = launcher.write("temporary/before", "").parent

    launcher.launch(*launcher.script(KILLED), f"env_vars.TMPDIR={temporary}", "max_restarts=0", expect=1)

    # The program named the file for how many entries it saw there: that file, and its folder.
    assert [path.name for path in temporary.iterdir()] == ["2"]
