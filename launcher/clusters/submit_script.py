"""Submits the run in the current folder. A `submit.sh` runs this from runtime.zip, so no launcher need be installed.

python -m launcher.clusters.submit_script BACK_END [ARGUMENT ...]
"""

import importlib.util
import sys
from pathlib import Path

from validations.errors import LauncherError, UsageError

REQUIREMENTS = {
    "k8s": ((3, 11), ("kubernetes", "pydantic")),
    "ray": ((3, 11), ()),
    "sagemaker": ((3, 9), ("boto3",)),
}
"""Each back end's `submission` module needs this version of Python, and these packages."""


def _check_python(back_end: str) -> None:
    version, packages = REQUIREMENTS[back_end]
    if sys.version_info < version:
        raise UsageError(
            f"{sys.executable} is older than {version[0]}.{version[1]}. Set PYTHON to a newer one."
        )
    if missing := " and ".join(name for name in packages if not importlib.util.find_spec(name)):
        raise UsageError(f"{sys.executable} lacks {missing}. Install that, or set PYTHON to one that has it.")


def main(back_end: str, *arguments: str) -> int:
    try:
        _check_python(back_end)
        submission = importlib.import_module(f"launcher.clusters.{back_end}.submission")
        print(submission.submit_from_script(Path.cwd(), *arguments))
    except LauncherError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
