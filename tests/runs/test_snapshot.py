"""What the copy of a script's folder holds, and what it leaves out."""

import io
import subprocess
import tarfile

import pytest

from launcher.agent import records
from launcher.clusters.k8s import payload

KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nbm90IGEgcmVhbCBrZXk=\n-----END OPENSSH PRIVATE KEY-----\n"
CREDENTIALS = {
    "id_rsa": "x",
    "prod.env": "A=b",
    "credentials.json": "{}",
    "keys/deploy": KEY,
    "account.json": '{"private_key": "' + KEY.replace("\n", "\\n") + '"}',
    "login.txt": "hf_" + "aB3" * 12 + "\n",
}
CODE = {
    "train.py": "",
    "secrets.py": "",
    "credentials.py": f"HEADER = {KEY.splitlines()[0]!r}",
    "tokenizer.json": "{}",
    "tokens.txt": "a b",
    "id_rsa.pub": "ssh-rsa AAAA",
    "ca.pem": "-----BEGIN CERTIFICATE-----\nAAAA",
    ".env.example": "A=",
    "env/environment.yaml": "",
}
LARGE = 11 * 2**20


def write_all(launcher, files):
    for name, content in files.items():
        path = launcher.write(f"code/{name}", "" if isinstance(content, int) else content)
        if isinstance(content, int):
            with path.open("wb") as file:
                file.truncate(content)


def copied(launcher, *overrides):
    run = launcher.dry_run("training_cfg.entry_script=code/train.py", *overrides)
    code = run / "training/code"
    names = {str(path.relative_to(code)) for path in code.rglob("*") if path.is_file()}
    return names, " ".join(records.remarks(run / "training")["warnings"])


@pytest.mark.parametrize("in_git", [False, True])
def test_credentials_are_left_out_and_named_and_code_is_not(launcher, in_git):
    write_all(launcher, CREDENTIALS | CODE)
    if in_git:
        subprocess.run("git init -q && git add .", shell=True, cwd=launcher.folder / "code", check=True)
    names, warnings = copied(launcher)
    assert names == set(CODE)
    assert [name for name in CREDENTIALS if name not in warnings] == []


def test_outside_a_repository_gitignore_leaves_out_what_git_would(launcher):
    rules = {
        ".gitignore": "*.log\n!keep.log\n/top.txt\nprivate/\n!private/a\n**/x/*.tmp\n!\n",
        "a/.gitignore": "!b.log\nc",
    }
    others = "train.py b.log keep.log top.txt c private/a a/top.txt a/b.log a/d.log a/c a/private a/x/y.tmp"
    write_all(launcher, rules | dict.fromkeys(others.split(), ""))
    names, warnings = copied(launcher)
    listing = "git init -q && git -c core.excludesFile= ls-files --others --exclude-standard"
    assert names == set(
        subprocess.check_output(listing, shell=True, cwd=launcher.folder / "code", text=True).split()
    )
    assert "private" in warnings and "a/d.log" in warnings


def test_launcherignore_has_the_last_word(launcher):
    own = "docs/\n!settings.env\n!built/needed.so\n!table.bin\n!conf/"
    files = {"settings.env": "", "built/needed.so": "", "table.bin": LARGE, "train.py": ""}
    files |= {".gitignore": "built/", ".launcherignore": own}
    write_all(launcher, files | {"docs/a.md": "", "built/other.o": "", "conf/id_rsa": ""})
    assert copied(launcher)[0] == set(files)


def test_kubernetes_sends_the_same_copy(launcher):
    write_all(launcher, CREDENTIALS | CODE)
    run = launcher.dry_run("training_cfg.entry_script=code/train.py", "cluster=k8s")
    with tarfile.open(fileobj=io.BytesIO(payload.packed(run)["files.tar.gz"])) as archive:
        sent = {m.name.removeprefix("training/code/") for m in archive if m.isfile() and "/code/" in m.name}
    assert sent == set(CODE)


@pytest.mark.slow
def test_a_script_beside_too_many_files_is_refused_until_they_are_named(launcher):
    write_all(launcher, {"train.py": "", "images/0": ""})
    for number in range(1, 5001):
        (launcher.folder / f"code/images/{number}").touch()
    message = launcher.refused("training_cfg.entry_script=code/train.py")
    assert "5,000 files, most of all in images" in message and ".launcherignore" in message
    launcher.write("code/.launcherignore", "images/")
    assert copied(launcher) == ({"train.py", ".launcherignore"}, "")


def test_results_beside_the_script_do_not_count(launcher):
    write_all(launcher, {"train.py": "", "results/a-sweep/sweep.json": "", "results/a-sweep/report.html": ""})
    for _ in range(2):
        assert copied(launcher, "base_results_dir=code/results") == ({"train.py"}, "")


@pytest.mark.parametrize(
    ("script", "argument", "is_copied"),
    [
        ("glob.glob('data/*.jsonl')", "x", True),
        ("Path('data').iterdir()", "x", True),
        ("open(f'data/{name}.jsonl')", "x", True),
        ("", "--from=./data", True),
        ("open(sys.argv[1]), batch['data']", "/somewhere/data/big.jsonl", False),
    ],
)
def test_a_large_file_is_copied_if_a_relative_path_may_mean_it(launcher, script, argument, is_copied):
    write_all(launcher, {"train.py": script, "data/big.jsonl": LARGE, "data/small.jsonl": "{}"})
    names, warnings = copied(launcher, f"training_cfg.script_args={argument}")
    assert ("data/big.jsonl" in names, "data/big.jsonl" in warnings) == (is_copied, not is_copied)


def test_data_that_the_script_needs_and_that_is_too_large_to_copy_is_refused(launcher):
    write_all(launcher, {"train.py": "os.listdir('data')", "data/big.jsonl": 201 * 2**20})
    message = launcher.refused("training_cfg.entry_script=code/train.py")
    assert "200 MiB" in message and "in data" in message and "absolute paths" in message
