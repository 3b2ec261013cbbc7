"""CPU seconds and peak memory of data preparation, on a corpus and on ten times that corpus.

python benchmarks/data_preparation.py [MEGABYTES]
"""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

ROOT = Path(__file__).resolve().parents[1]
MOST_TIME, MOST_MEMORY = 12, 1.25
WORDS_IN_A_DOCUMENT = 400


def write_corpus(path: Path, megabytes: float) -> None:
    """Words of the language reference in random order, in one shard: the hardest case for memory."""
    words, chance, size = " ".join(topics.values()).split(), random.Random(0), 0
    with gzip.open(path, "wt", compresslevel=1, encoding="utf-8") as file:
        while size < megabytes * 1e6:
            size += file.write(
                json.dumps({"text": " ".join(chance.choices(words, k=WORDS_IN_A_DOCUMENT))}) + "\n"
            )


def measure(folder: Path, megabytes: float) -> tuple[float, float]:
    folder.mkdir()
    write_corpus(folder / "corpus.jsonl.gz", megabytes)
    config = {
        "data": {"train_dir": str(folder / "corpus.jsonl.gz")},
        "tokenizer": {"vocab_size": 4096, "sample_characters": 1_000_000},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    process = subprocess.Popen(
        [sys.executable, "-m", "launcher.workloads.data_preparation"],
        cwd=ROOT,
        env={**os.environ, "LAUNCHER_STAGE_DIR": str(folder), "RAYON_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("data preparation failed")
    report = json.loads((folder / "output/report.json").read_text())
    seconds = usage.ru_utime + usage.ru_stime
    memory = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    tokens = report["train_tokens"] + report["validation_tokens"]
    print(f"{megabytes:>6g} MB {tokens:>12,} tokens {seconds:>7.1f} CPU s {memory:>6.0f} MiB")
    return seconds, memory


def main() -> None:
    megabytes = float(sys.argv[1]) if len(sys.argv) > 1 else 4
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (measure(Path(scratch, str(times)), megabytes * times) for times in (1, 10))
    time, memory = large[0] / small[0], large[1] / small[1]
    print(f"time x{time:.1f} (at most {MOST_TIME}), memory x{memory:.2f} (at most {MOST_MEMORY})")
    sys.exit(time > MOST_TIME or memory > MOST_MEMORY)


if __name__ == "__main__":
    main()
