"""Runs in the job: `digests.py ALGORITHM FOLDER` writes a list that `sha256sum --check` reads."""

import hashlib
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    algorithm, folder = sys.argv[1], Path(sys.argv[2])
    with Path(os.environ["LAUNCHER_OUTPUT_DIR"], f"{algorithm.upper()}SUMS").open("w") as listing:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            with path.open("rb") as file:
                print(
                    f"{hashlib.file_digest(file, algorithm).hexdigest()}  {path.relative_to(folder)}",
                    file=listing,
                )
