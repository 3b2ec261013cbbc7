"""How much the launcher adds to the start of a script, and of training. Offline.

The clock runs from the start of the back end's submit.sh to the first line of a user's script, or to the first
training step on the task of training.py. The yardstick is the same script, or plain_trl.py, started directly under
the same process launcher. They take turns, and what is added is the median of the pairs' differences. Ours does not
import a DeepSpeed that it does not use; the probe spares TRL that too, so that it hides none of our cost.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from contestant import ROOT, Contestant, Seconds, launched
from race_entries import command_of
from race_task import Task

sys.path.insert(0, str(ROOT))

from launcher.agent.network import free_port


def _python_under(launcher: str) -> list[str]:
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    return [sys.executable, *(torchrun.split() if launcher == "torchrun" else ())]


def _start(command: Sequence[object], folder: Path, *, trains: bool) -> Seconds:
    with closing(Contestant(command, folder, trains=trains)) as contestant:
        while contestant.step():
            pass
        return contestant.start


def first_line(launcher: str, folder: Path) -> tuple[Seconds, Seconds]:
    script = folder / "first_line.py"
    script.write_text("import step_probe; step_probe.report()\n")
    ours = launched(f"training_cfg.entry_script={script}", f"training_cfg.launcher={launcher}")
    return _start(ours, folder, trains=False), _start(
        [*_python_under(launcher), script], folder, trains=False
    )


def first_step(task: Task) -> tuple[Seconds, Seconds]:
    direct = [*_python_under("torchrun"), *command_of("trl", task, seed=0)[1:]]
    return _start(command_of("ours", task, seed=0), task.folder, trains=True), _start(
        direct, task.folder, trains=True
    )


def print_starts(starts: Mapping[str, Sequence[tuple[Seconds, Seconds]]]) -> None:
    print("| Seconds until | Ours | Directly | Added (range) | Added CPU time | Bar |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, pairs in starts.items():
        ours, direct = (statistics.median(pair[side].wall for pair in pairs) for side in (0, 1))
        added = [launched.wall - plain.wall for launched, plain in pairs]
        wall, cpu = (
            statistics.median(added),
            statistics.median(launched.cpu - plain.cpu for launched, plain in pairs),
        )
        print(
            f"| {name} | {ours:.2f} | {direct:.2f} | {wall:+.2f} ({min(added):+.2f} to {max(added):+.2f}) "
            f"| {cpu:+.2f} | 1 s: {'met' if max(wall, cpu) < 1 else 'MISSED'} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3, help="of each start")
    if not (rounds := range(parser.parse_args().rounds)):
        parser.error("it takes at least one round")
    with tempfile.TemporaryDirectory() as name:
        task = Task(Path(name), steps=2)
        starts = {
            f"a script's first line, under `{launcher}`": [first_line(launcher, task.folder) for _ in rounds]
            for launcher in ("python", "torchrun")
        }
        print_starts(starts | {"the first training step": [first_step(task) for _ in rounds]})


if __name__ == "__main__":
    main()
