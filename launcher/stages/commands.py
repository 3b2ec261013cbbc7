"""The commands that start a stage's processes on one node."""

from collections.abc import Sequence

from launcher.plan import Variable, Word


def workload(module: str) -> tuple[Word, ...]:
    """One of our workloads as a program. It finds its settings through `StageRun.load`."""
    return ("-m", f"launcher.workloads.{module}")


def python(program: Sequence[Word]) -> tuple[Word, ...]:
    """One process a node. `program` is a script and its arguments, or `-m`, a module and its arguments."""
    return ("python", *program)


def torchrun(program: Sequence[Word], processes: int) -> tuple[Word, ...]:
    flags: tuple[Word, ...] = ("--module",) if program[0] == "-m" else ()
    target, *arguments = program[len(flags) :]
    return (
        *("torchrun", "--nnodes", Variable("NNODES"), "--node-rank", Variable("NODE_RANK")),
        *("--master-addr", Variable("MASTER_ADDR"), "--master-port", Variable("MASTER_PORT")),
        *("--nproc-per-node", str(processes), *flags),
        # Without `--`, torchrun reads an argument such as `--n` as short for one of its own.
        *("--", target),
        # torchrun fills `$local_rank` into the arguments, and halves `$$`.
        *(word.replace("$", "$$") if isinstance(word, str) else word for word in arguments),
    )
