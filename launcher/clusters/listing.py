"""Observes many runs on a back end whose listings give states, but no reasons or metrics.

Each call also reads a few runs in full. What a finished run showed is cached in its `ending.json`.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict

from launcher.agent import records
from launcher.agent.files import write_atomically
from launcher.agent.records import State
from launcher.clusters.base import Observed
from launcher.runs.run import Run
from launcher.runs.status import Observation, run_status

MOST_READ = 10
_CACHE_FILE = "ending.json"


def observe_many(
    runs: Sequence[Run],
    list_states: Callable[[Sequence[Run]], Sequence[Observed | None]],
    observe: Callable[[Run], Observed],
) -> list[Observed]:
    """Returns each run's stages. Where `list_states` gives None, the run is read in full with `observe`."""
    seen = {run.folder: _cached(run) for run in runs}
    asked = [run for run in runs if seen[run.folder] is None]
    unlisted, ended, going = list[Run](), list[Run](), list[Run]()
    for run, listed in zip(asked, list_states(asked), strict=True):
        seen[run.folder] = listed
        if listed is None:
            unlisted.append(run)
        elif any(stage.state is not State.PENDING for stage in listed.values()):
            (ended if all(stage.state.is_over for stage in listed.values()) else going).append(run)
    for run in unlisted + (ended + going)[:MOST_READ]:
        submission = _submission(run)
        observed = seen[run.folder] = observe(run)
        if observed and run_status(run, observed).state.is_over:
            stages = {name: asdict(stage) for name, stage in observed.items()}
            with suppress(OSError):  # somebody else's run can be looked at too
                text = json.dumps({"format": 1, "submission": submission, "stages": stages})
                write_atomically(run.folder / _CACHE_FILE, text)
    return [seen[run.folder] or {} for run in runs]


def final_observation(run: Run, stage: str, state: State) -> Observation:
    """Returns a listed state as a final one, which holds even if the run is cancelled later."""
    record = records.read_record(run.folder / stage)
    if not records.is_final(record):
        record = {"state": state.value, "round": records.round_of(run.folder / stage)}
    return Observation(state, record=record)


def _submission(run: Run) -> list[str]:
    """Returns a value that changes whenever a stage is submitted again."""
    return [f"{run.job_id(name)} {records.round_of(run.folder / name)}" for name in run.stage_names]


def _cached(run: Run) -> Observed | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        kept = json.loads((run.folder / _CACHE_FILE).read_bytes())
        if kept["submission"] == _submission(run):
            return {
                name: Observation(State(stage["state"]), stage["reason"], stage["record"])
                for name, stage in kept["stages"].items()
            }
    return None
