"""Prints, as JSON, every attribute that the source reads, with the class that mypy finds it to be read on.

Where mypy knows no class, as within `StageRun[Any]`, the attribute before it stands there: `.trainer` for
`settings.trainer.tf32`. Arguments are further files to read. It runs in a process of its own,
since mypy tunes the interpreter.
"""

import json
import sys
from pathlib import Path

from mypy import build, nodes, types
from mypy.find_sources import create_source_list
from mypy.options import Options

ROOT = Path(__file__).parents[2]


def classes_in(kind):
    kind = types.get_proper_type(kind)
    if isinstance(kind, types.UnionType):
        return [name for item in kind.items for name in classes_in(item)]
    if isinstance(kind, types.TypeVarType):
        return classes_in(kind.upper_bound)
    return [kind.type.fullname] if isinstance(kind, types.Instance) else []


def dumped_by_name(call):
    """The keys that `model_dump(include={...})` hands on."""
    chosen = dict(zip(call.arg_names, call.args, strict=True)).get("include")
    if call.callee.name != "model_dump" or not isinstance(chosen, nodes.SetExpr):
        return []
    return [item.value for item in chosen.items if isinstance(item, nodes.StrExpr)]


def reads(paths):
    options = Options()
    options.export_types = options.preserve_asts = True
    # Our own annotations are enough, and the libraries' take most of the time.
    options.no_site_packages = options.ignore_missing_imports = True
    options.python_executable, options.incremental, options.cache_dir = None, False, "/dev/null"
    found = build.build(create_source_list(paths, options), options).types
    for expression in found:
        if isinstance(expression, nodes.MemberExpr):
            owner, kind = expression.expr, types.get_proper_type(found.get(expression.expr))
            yield from ((name, expression.name) for name in classes_in(kind))
            if isinstance(kind, types.AnyType) and isinstance(owner, nodes.MemberExpr):
                yield f".{owner.name}", expression.name
        elif isinstance(expression, nodes.CallExpr) and isinstance(expression.callee, nodes.MemberExpr):
            owners = classes_in(found.get(expression.callee.expr))
            yield from ((owner, name) for owner in owners for name in dumped_by_name(expression))


if __name__ == "__main__":
    json.dump(sorted(set(reads([f"{ROOT}/launcher", f"{ROOT}/validations", *sys.argv[1:]]))), sys.stdout)
