"""For a back end whose listings give states but no figures: a few runs at each look are also read in full.

What a run that is over told is kept in its `ending.json`, so it is asked about only once.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict

from launcher.agent import records
from launcher.agent.files import write_atomically
from launcher.agent.records import State
from launcher.runs.run import Run
from launcher.runs.status import Observation, run_status

Observed = Mapping[str, Observation]

MOST_READ = 10
_FILE = "ending.json"


def observe_many(
    runs: Sequence[Run],
    listed: Callable[[Sequence[Run]], Sequence[Observed | None]],
    observe: Callable[[Run], Observed],
) -> list[Observed]:
    """`listed` gives None for a run whose state its listings do not tell."""
    seen = {run.folder: _recalled(run) for run in runs}
    asked = [run for run in runs if seen[run.folder] is None]
    seen |= {run.folder: told for run, told in zip(asked, listed(asked), strict=True)}
    begun = {
        run.folder: (not all(stage.state.is_over for stage in told.values()), run)
        for run in asked
        if (told := seen[run.folder]) and any(stage.state is not State.PENDING for stage in told.values())
    }
    ended_first = [run for _, run in sorted(begun.values(), key=lambda entry: entry[0])]
    for run in (*(run for run in asked if seen[run.folder] is None), *ended_first[:MOST_READ]):
        submission = _submission(run)
        told = seen[run.folder] = observe(run)
        if told and run_status(run, told).state.is_over:
            stages = {name: asdict(stage) for name, stage in told.items()}
            with suppress(OSError):  # somebody else's run can be looked at too
                text = json.dumps({"format": 1, "submission": submission, "stages": stages})
                write_atomically(run.folder / _FILE, text)
    return [seen[run.folder] or {} for run in runs]


def verdict(run: Run, stage: str, state: State) -> Observation:
    """A stage's final state, which holds even if the run is cancelled later."""
    here = records.read_record(run.folder / stage)
    record = (
        here
        if records.is_final(here)
        else {"state": state.value, "round": records.round_of(run.folder / stage)}
    )
    return Observation(state, record=record)


def _submission(run: Run) -> list[str]:
    """It changes when a stage is sent again."""
    return [f"{run.job_id(name)} {records.round_of(run.folder / name)}" for name in run.stage_names]


def _recalled(run: Run) -> Observed | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        kept = json.loads((run.folder / _FILE).read_bytes())
        if kept["submission"] == _submission(run):
            return {
                name: Observation(State(stage["state"]), stage["reason"], stage["record"])
                for name, stage in kept["stages"].items()
            }
    return None
