"""The verbs of the command line, by name."""

from collections.abc import Callable, Sequence

from launcher.registry import Registry

VERBS: Registry[Callable[[Sequence[str]], int]] = Registry(
    "recipe_launcher.verbs",
    {
        "cancel": "launcher.cli.run_verbs:cancel",
        "chat": "launcher.cli.chat:chat",
        "clean": "launcher.cli.clean:clean",
        "compare": "launcher.cli.compare:compare",
        "completion": "launcher.cli.completion:completion",
        "doctor": "launcher.cli.doctor:doctor",
        "fetch": "launcher.cli.run_verbs:fetch",
        "fit": "launcher.cli.fit:fit",
        "logs": "launcher.cli.logs:logs",
        "on-nodes": "launcher.cli.on_nodes:on_nodes",
        "preview": "launcher.cli.preview:preview",
        "recipes": "launcher.cli.recipes:recipes",
        "report": "launcher.cli.report:report",
        "rerun": "launcher.cli.rerun:rerun",
        "resume": "launcher.cli.resume:resume",
        "runs": "launcher.cli.run_verbs:runs",
        "schema": "launcher.cli.schema:schema",
        "status": "launcher.cli.run_verbs:status",
        "submit": "launcher.cli.run_verbs:submit",
        "wait": "launcher.cli.run_verbs:wait",
    },
)
