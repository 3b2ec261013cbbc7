"""Applies the user's choice of process launcher: torchrun, accelerate, deepspeed, Ray or plain python."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from launcher.plan import Job, Word
from launcher.settings.launchers import LauncherSettings
from launcher.stages import commands
from launcher.stages.launchers import accelerate_flags, accelerate_launch
from launcher.stages.ray import on_ray
from validations.errors import Fault


def check_launcher(settings: LauncherSettings, key: str, processes: int | None) -> Iterable[Fault]:
    """Checks the settings under `key`. `processes` is how many the user asked for on a node, if any."""
    flags = accelerate_flags.named(settings.accelerate_launch_args)
    flags_key = f"{key}.accelerate_launch_args"
    is_script = hasattr(settings, "entry_script")
    if settings.launcher == "ray" and not is_script:
        cure = "Remove it. To run this on a Ray cluster, use cluster=ray"
        yield Fault(f"{key}.launcher", "is for scripts that use Ray themselves", cure, "ray")
    if settings.launcher == "accelerate":
        yield from accelerate_launch.check(flags, flags_key, for_recipe=not is_script)
    elif flags:
        yield Fault(flags_key, f"{settings.launcher} would ignore these", f"Set {key}.launcher=accelerate")
    if settings.launcher == "python" and processes and processes > 1:
        problem = f"starts one process a node, but {processes} were asked for"
        yield Fault(f"{key}.launcher", problem, "Ask for one, or use torchrun", "python")


def with_launcher(job: Job, settings: LauncherSettings, program: Sequence[Word]) -> Job:
    """Returns the job with the command that starts `program`. Its nodes and processes must be set."""
    if settings.launcher == "torchrun":
        return replace(job, command=commands.torchrun(program, job.processes_per_node))
    if settings.launcher == "ray":
        return on_ray(job, program)
    if settings.launcher == "python":
        # `processes_per_node` stays: it is also how many devices the one process is given.
        return replace(job, command=_start_ranks("python", 1, program))
    job = replace(job, packages=(*job.packages, settings.launcher))
    if settings.launcher == "deepspeed":
        return replace(job, command=_start_ranks("deepspeed", job.processes_per_node, program))
    is_ours = program[0] == "-m" and str(program[1]).startswith("launcher.workloads.")
    flags = accelerate_flags.named(settings.accelerate_launch_args)
    return accelerate_launch.with_accelerate(job, flags, program, shard=not is_ours)


def _start_ranks(launcher: str, processes: int, program: Sequence[Word]) -> tuple[Word, ...]:
    return commands.python(("-m", "launcher.agent.start_ranks", launcher, str(processes), *program))
