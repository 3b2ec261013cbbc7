"""A job in a bare Python gets its packages from an index on loopback, once for all nodes and runs."""

import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

USES = "import greeter, base; print('has', greeter.VERSION, base.VERSION, 'site-packages' in base.__file__)"


def wheel(folder, name, version, *needs):
    file, info = folder / name / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    file.parent.mkdir(parents=True, exist_ok=True)
    needed = "".join(f"Requires-Dist: {need}\n" for need in needs)
    files = {
        f"{name}.py": f"VERSION = '{version}'",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needed}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in (*files, f"{info}/RECORD"))
    with zipfile.ZipFile(file, "w") as archive:
        for member, text in files.items():
            archive.writestr(member, text)
    return file


@pytest.fixture
def index(tmp_path):
    wheel(tmp_path / "index", "greeter", "1.0", "base")
    wheel(tmp_path / "index", "base", "2.0")

    class Counting(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Counting, directory=tmp_path / "index")) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def bare(launcher, index):
    """Returns the overrides for a Python that has no pip, and only release 1.0 of `base`."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", launcher.folder / "bare"], check=True)
    with zipfile.ZipFile(wheel(launcher.folder, "base", "1.0")) as archive:
        archive.extractall(next(launcher.folder.glob("bare/lib/*/site-packages")))
    variables = {
        "UV_DEFAULT_INDEX": index.url,
        "UV_NO_CONFIG": "1",
        "UV_INDEX": index.url,
        "UV_EXTRA_INDEX_URL": index.url,
    }
    python = f"python={launcher.folder}/bare/bin/python"
    return *launcher.script(USES), python, *(f"env_vars.{name}={value}" for name, value in variables.items())


def logs(run):
    return "".join(file.read_text() for file in run.glob("training/logs/*.log"))


@pytest.mark.cluster
def test_the_login_node_installs_for_all_nodes_and_a_second_run_installs_nothing(
    launcher, slurm, index, bare
):
    launcher.write("more.txt", "greeter  # says hello\r\n")
    launcher.write("requirements.txt", "\ufeff# ours\n-r more.txt\n")
    launch = *bare, "cluster=slurm", "training_cfg.run.nodes=2"
    launcher.cli("submit", first := launcher.dry_run(*launch, "requirements=requirements.txt"))
    assert "/greeter/greeter-1.0-py3-none-any.whl" in index.asked
    launcher.cli("wait", first)
    assert (logs(first).count("installing the"), logs(first).count("has 1.0 1.0 True")) == (0, 2)

    index.asked.clear()
    launcher.cli("wait", second := launcher.launch(*launch, "requirements=[greeter]"))
    assert (index.asked, logs(second).count("has 1.0 1.0 True")) == ([], 2)


@pytest.mark.cluster
def test_after_a_pre_script_two_nodes_install_once(launcher, slurm, bare):
    launch = *bare, "cluster=slurm", "training_cfg.run.nodes=2", "pre_script=[':']", "requirements=[greeter]"
    launcher.cli("wait", run := launcher.launch(*launch))
    assert (logs(run).count("installing the"), logs(run).count("has 1.0 1.0 True")) == (1, 2)


@pytest.mark.cluster
def test_a_package_that_the_index_lacks_is_refused_before_the_queue(launcher, slurm, bare):
    refusal = launcher.cli(*bare, "cluster=slurm", "requirements=absent", expect=2).stderr
    assert "absent" in refusal and "Nothing was submitted" in refusal


def test_another_version_goes_before_the_pythons_own_and_leaves_that_whole(launcher, bare):
    assert "has 1.0 2.0 False" in logs(launcher.launch(*bare, "requirements=[greeter,'base>=2']"))
    assert next(launcher.folder.glob("bare/lib/*/site-packages/base.py")).read_text() == "VERSION = '1.0'"


def test_a_package_that_the_index_lacks_fails_at_once(launcher, bare):
    (stage,) = launcher.stages(launcher.launch(*bare, "requirements=absent", expect=1)).values()
    assert (stage["cause"], stage["attempts"]) == ("missing_package", 1)
    assert "absent" in " ".join(stage["last_lines"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("-e .", "code_dir"),
        ("./wheels/a.whl", "relative path"),
        ("-r requirements.txt", "includes itself"),
        ("-r absent.txt", "cannot read"),
        ("--index-url https://me:hunter2secret@example.invalid/simple", "requirements"),
    ],
)
def test_what_a_job_could_not_use_or_must_not_store_is_refused(launcher, text, words):
    launcher.write("requirements.txt", text)
    refusal = launcher.refused("requirements=requirements.txt")
    assert words in refusal and "hunter2" not in refusal
