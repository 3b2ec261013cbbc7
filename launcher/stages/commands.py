"""Builds the commands that start a stage's processes on one node."""

from collections.abc import Sequence

from launcher.agent import contract
from launcher.plan import Variable, Word

NEURON_CACHE = {"NEURON_COMPILE_CACHE_URL": Variable(contract.RUN_DIR, "/../neuron-compile-cache")}
"""Compiling for Trainium takes minutes, so restarts and later runs share a cache beside the run folders."""


def workload(module: str) -> tuple[Word, ...]:
    """Returns one of our workloads as a program. It finds its settings through `StageRun.load`."""
    return ("-m", f"launcher.workloads.{module}")


def python(program: Sequence[Word]) -> tuple[Word, ...]:
    """Returns the command for one process a node. `program` is a script, or `-m` and a module, with its arguments."""
    return ("python", *program)


def torchrun(program: Sequence[Word], processes: int) -> tuple[Word, ...]:
    return (
        *("torchrun", "--nnodes", Variable("NNODES"), "--node-rank", Variable("NODE_RANK")),
        *("--master-addr", Variable("MASTER_ADDR"), "--master-port", Variable("MASTER_PORT")),
        *("--nproc-per-node", str(processes), *for_torchrun(program)),
    )


def for_torchrun(program: Sequence[Word]) -> tuple[Word, ...]:
    """Returns the program as the last words of `torchrun`, or of `accelerate launch`, which hands them to it."""
    flags: tuple[Word, ...] = ("--module",) if program[0] == "-m" else ()
    target, *arguments = program[len(flags) :]
    # torchrun fills `$local_rank` into the arguments, and halves `$$`.
    escaped = (word.replace("$", "$$") if isinstance(word, str) else word for word in arguments)
    # Without `--`, torchrun reads an argument such as `--n` as short for one of its own.
    return (*flags, "--", target, *escaped)
