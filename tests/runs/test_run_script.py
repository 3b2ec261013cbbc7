"""run.sh, through real bash."""

import subprocess

from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from tests.support import awkward

PIECES = st.sampled_from(awkward.VALUES) | st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0")
)
TEXT = st.lists(PIECES, max_size=3).map("".join)


@settings(
    max_examples=8,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(st.lists(TEXT, min_size=15, max_size=25))
@example(awkward.VALUES)
def test_any_text_arrives_byte_for_byte(launcher, values):
    run = launcher.dry_run(*launcher.script(awkward.REPORTS), *awkward.overrides(values))
    subprocess.run([run / "training/run.sh"], check=True)
    awkward.assert_arrived(run, values)


def test_pre_and_post_script_surround_the_command_and_its_status_is_kept(launcher):
    script = launcher.script("import os; print(os.environ['FROM_PRE']); raise SystemExit(7)")
    run = launcher.dry_run(
        *script, "pre_script=export FROM_PRE=hello", "post_script=[echo a,echo ended $status]"
    )
    done = subprocess.run([run / "training/run.sh"], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("hello\na\nended 7\n", 7)


def test_a_failing_pre_script_keeps_the_command_from_running(launcher):
    run = launcher.dry_run(*launcher.script("print('ran')"), "pre_script=false")
    done = subprocess.run([run / "training/run.sh"], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("", 1)


def test_an_environment_that_pre_script_activates_supplies_the_interpreter(launcher):
    for name in ("python", "python3"):
        launcher.write(f"env/bin/{name}", "#!/bin/sh\necho activated").chmod(0o755)
    run = launcher.dry_run(*launcher.script(""), f"pre_script=PATH={launcher.folder}/env/bin:$PATH")
    assert subprocess.check_output([run / "training/run.sh"], text=True) == "activated\n"


def test_a_template_can_be_replaced(launcher):
    launcher.write("own/run.sh.j2", "#!/bin/sh\necho {{ job.name | sh }} by hand\n")
    run = launcher.dry_run("templates_dir=own")
    assert subprocess.check_output([run / "training/run.sh"], text=True) == "training by hand\n"
    launcher.write("broken/run.sh.j2", "{{ nothing }}")
    assert "'nothing' is undefined" in launcher.refused("templates_dir=broken")
