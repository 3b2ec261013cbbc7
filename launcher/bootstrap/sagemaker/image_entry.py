"""Becomes the image's own entry point, in its own folder, as SageMaker would start it without ours."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from launcher.agent import contract
from launcher.bootstrap.sagemaker import layout


def main() -> None:
    start = json.loads(Path(os.environ[contract.STAGE_DIR], layout.IMAGE_START).read_bytes())
    try:
        os.chdir(start["folder"])
        os.execvp(start["command"][0], start["command"])
    except OSError as error:
        sys.exit(
            f"error: the image's entry point {start['command']} cannot start in {start['folder']}: "
            f"{error.strerror}. Set `container` to the trainer's image for SageMaker training jobs."
        )


if __name__ == "__main__":
    main()
