"""Checks and writes the flags of `accelerate launch`, without importing accelerate.

scripts/library_tables.py generates accelerate_flags.json from the parser of the version in constraints.txt.
"""

import json
import pkgutil
from collections.abc import Iterable, Mapping
from functools import cache

from validations.errors import Fault, suggest
from validations.types import spell

RESERVED = {
    flag: cure
    for flags, cure in {
        "num_processes": "Set trainer.devices, or run.ntasks_per_node for a script (default: all)",
        "num_machines": "Set trainer.num_nodes, or run.nodes for a script",
        "cpu tpu tpu_cluster": "Choose the hardware with instance_type",
        "module no_python": "Name the program with entry_script or entry_module",
        "aws_access_key_id aws_secret_access_key": "Use cluster=sm_jobs to run on SageMaker",
        """machine_rank main_process_ip main_process_port mpirun_hostfile deepspeed_hostfile
        deepspeed_exclusion_filter deepspeed_inclusion_filter deepspeed_multinode_launcher""": (
            "Remove it; the cluster chooses and joins the nodes"
        ),
    }.items()
    for flag in flags.split()
}
"""The job decides where the processes run. This maps each flag that would say so to what to set instead."""


@cache
def _table() -> dict[str, list[str]]:
    return dict(json.loads(pkgutil.get_data("launcher.stages.launchers", "accelerate_flags.json") or ""))


def named(flags: Mapping[str, object]) -> dict[str, object]:
    """Returns the flags that are set, under accelerate's own names: `--use-fsdp` becomes `use_fsdp`."""
    return {name.lstrip("-").replace("-", "_"): value for name, value in flags.items() if value is not None}


def check(flags: Mapping[str, object], key: str) -> Iterable[Fault]:
    table = _table()
    for name, value in flags.items():
        where, choices = f"{key}.{name}", table.get(f"choices of {name}")
        if name in RESERVED:
            yield Fault(where, "is decided by the job", RESERVED[name])
        elif name not in table["all"]:
            cure = suggest(name, table["all"]) or "See `accelerate launch --help`"
            yield Fault(where, "is not a flag of accelerate launch", cure)
        elif name in table["switches"] and not isinstance(value, bool):
            yield Fault(where, "is a switch", "Use true or false", value)
        elif any(isinstance(item, dict | list) for item in _items(value)):
            yield Fault(where, "takes a value or a list of values", "Write each flag as its own key", value)
        elif choices and _spell(name, value) not in choices:
            yield Fault(where, "is not a choice", suggest(_spell(name, value), choices), value)


def words(flags: Mapping[str, object]) -> Iterable[str]:
    for name, value in flags.items():
        if name in _table()["switches"]:
            yield from [f"--{name}"] if value else []
        elif name in _table()["repeated"]:
            yield from (f"--{name}={spell(item)}" for item in _items(value))
        else:
            yield f"--{name}={_spell(name, value)}"


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _spell(name: str, value: object) -> str:
    # accelerate reads these with `bool(text)`, to which `false` is true.
    if value is False and name in _table()["true unless empty"]:
        return ""
    # YAML reads their choice `no` as false.
    if value is False and name in ("mixed_precision", "dynamo_backend"):
        return "no"
    return ",".join(map(spell, _items(value)))
