"""Prints the fault campaign's tables from the results in its folder."""

import json
import statistics
from collections import Counter

from tests.support.fault_programs import TRAINERS
from tests.support.fault_trials import WARNED, has_struck

PROGRAMS = (*TRAINERS, "script")
BACK_ENDS = ("local", "slurm", "k8s")


def _read(folder):
    return {file.stem: json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))}


def _is_good(run):
    return run["state"] == "succeeded" and run["right_weights"] and not run["left"]


def _row(*cells):
    print(f"| {' | '.join(map(str, cells))} |")


def _median(faults, figure):
    values = [fault[figure] for fault in faults if figure in fault]
    return f"{statistics.median(values):.1f}" if values else ""


def _counts(title, faults):
    each = Counter(fault["program"] for fault in faults)
    redone = max((fault["steps_redone"] for fault in faults if "steps_redone" in fault), default="")
    _row(title, *(each[name] for name in PROGRAMS), len(faults), _median(faults, "to_restart"), redone)


def print_tables(folder, names):
    """Returns whether all went as it must, in the runs that have a result."""
    runs = _read(folder)
    dealt = [run | fault for run in runs.values() for fault in run["faults"]]
    struck = list(filter(has_struck, dealt))
    _row("Fault", *PROGRAMS, "All", "Seconds to the restart", "Most steps redone")
    _row("---", *["--:"] * (len(PROGRAMS) + 3))
    for kind in sorted({fault["fault"] for fault in struck}):
        _counts(kind, [fault for fault in struck if fault["fault"] == kind])
    for back_end in BACK_ENDS:
        _counts(f"all on `{back_end}`", [fault for fault in struck if fault["back_end"] == back_end])
    _counts("all on several ranks", [fault for fault in struck if fault["ranks"] > 1])
    _counts("all", struck)
    starts = (_median([f for f in struck if f["program"] == name], "start_up") for name in PROGRAMS)
    _row("seconds from the restart to a step", *starts, "", "", "")

    real = [fault for fault in struck if fault["program"] in TRAINERS]
    lossy = [fault for fault in struck if fault["fault"] in WARNED and fault.get("steps_redone")]
    bad = [name for name, run in runs.items() if not _is_good(run)]
    print(f"\n{len(struck)} faults struck, {len(real)} of them a trainer.")
    print(f"{len(dealt) - len(struck)} more are not counted, as the records do not show that they struck.")
    print(f"{len(lossy)} warned ones lost a step.")
    print(
        f"{len(runs) - len(bad)} of {len(runs)} runs succeeded with the right weights and left nothing behind."
    )
    loads = [f"{pick(run['load'] for run in runs.values()):.0f}" for pick in (min, max) if runs]
    for title, items in {
        "Load average as runs ended, least and most": loads,
        "Bad runs": bad,
        "Bad earlier results": [name for name, run in _read(folder / "earlier").items() if not _is_good(run)],
        "Attempts that ended with no fault dealt": [e for run in runs.values() for e in run["other_endings"]],
        "Not run yet": [name for name in names if name not in runs],
    }.items():
        if items:
            print(f"{title}: {'; '.join(items)}")
    return bool(runs) and not bad and not lossy
