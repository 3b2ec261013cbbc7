"""The verb `doctor`: checks what a launch will need, and says how to mend each miss."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from launcher.cli.arguments import Parser
from launcher.cli.launch import collection_of
from launcher.cli.output import echo, echo_stderr, print_json
from launcher.clusters.base import Finding
from launcher.clusters.machine import Machine
from launcher.plan import Plan
from launcher.planning.site_checks import machine_at
from launcher.verbs import launching
from validations.errors import ClusterError

_LIST_MISSING = """
import importlib.metadata as metadata, re, sys
for name in sys.argv[1:]:
    try: metadata.version(re.match(r"[\\w.-]+", name)[0])
    except metadata.PackageNotFoundError: print(name)
"""


def doctor(arguments: Sequence[str]) -> int:
    parser = Parser("doctor", "Check what a launch will need. Starts no job.").with_config_folders()
    options = (
        parser.with_overrides("those of the launch, such as cluster=slurm")
        .with_script_arguments()
        .read(arguments)
    )
    config, plan = launching.plan_draft(launching.draft(options.overrides, collection_of(options)), "check")
    findings = [_results_folder(plan), *config.cluster.doctor(plan)]
    is_in_sight = config.cluster.shares_files or (config.cluster.login_host and findings[1].ok)
    if is_in_sight and not config.launch.container:
        findings += _interpreter(machine_at(config.cluster.login_host), plan)
    misses = [finding for finding in findings if not finding.ok]
    if options.json or config.launch.json_output:
        print_json({"ok": not misses, "findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            echo(
                f"{'ok  ' if finding.ok else 'MISS'}  {': '.join(filter(None, [finding.subject, finding.detail]))}"
            )
            if not finding.ok:
                echo(f"      {finding.cure}")
    if misses:
        echo_stderr(
            f"error: a launch on {config.cluster_name} would miss: {', '.join(m.subject for m in misses)}."
        )
    return ClusterError.exit_status if misses else 0


def _results_folder(plan: Plan) -> Finding:
    nearest = next(folder for folder in plan.run_dir.parents if folder.exists())
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return Finding("a writable results folder", writable, str(plan.run_dir.parent), "Set base_results_dir")


def _interpreter(machine: Machine, plan: Plan) -> Iterator[Finding]:
    packages = sorted({package for job in plan.jobs for package in job.packages if not plan.install_stack})
    done = machine.run([plan.python, "-c", _LIST_MISSING, *packages])
    if done.status:
        cure = "Set `python` to Python 3.11 or newer"
        yield Finding(f"the interpreter {plan.python}", False, done.errors.strip().rpartition("\n")[2], cure)
        return
    missing = done.output.split()
    detail = (
        f"lacks {', '.join(missing)}" if missing else f"has {', '.join(packages) or 'all that is needed'}"
    )
    cure = f"{plan.python} -m pip install {' '.join(missing)}, or set install_stack=true, `python` or `container`"
    yield Finding(f"the interpreter {plan.python}", not missing, detail, cure)
