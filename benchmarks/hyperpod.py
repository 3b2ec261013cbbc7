"""Renders the command lines of a checkout of aws/sagemaker-hyperpod-recipes, and translates their recipes.

python benchmarks/hyperpod.py CHECKOUT [--steps render,translate,compare] [--only PATTERN] [OVERRIDE ...]

Nothing is submitted. `compare` runs the checkout's own launcher, as a dry run, and compares the trainers' configs.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import yaml
from omegaconf import OmegaConf

sys.path.insert(0, str(Path(__file__).parents[1]))

from launcher.config.compose import Collection
from launcher.config.overrides import Override
from launcher.verbs import launching
from validations.errors import UsageError

VARIABLES = {
    **dict.fromkeys(("TRAIN_DIR", "TRAIN_DATA"), "/fsx/data/train.parquet"),
    **dict.fromkeys(("VAL_DIR", "VAL_DATA"), "/fsx/data/val.parquet"),
    **dict.fromkeys(("MODEL_NAME_OR_PATH", "ACTOR_MODEL_PATH"), "/fsx/model"),
    "TRAIN_DATA_NAME": "train",
    "VAL_DATA_NAME": "val",
    "EXP_DIR": "/fsx/experiment",
    "CONTAINER": "123456789012.dkr.ecr.us-east-1.amazonaws.com/trainer:1",
    "CONTAINER_MOUNT": "/fsx",
    "NAMESPACE": "team",
}
CLAIM = "cluster.persistent_volume_claims=[{claimName: fsx, mountPath: /fsx}]"
"""Our trainer's output must lie on a volume, and their cluster/k8s.yaml names none."""
SEES_ALL_GPUS = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"
THEIR_LAUNCHER = """
import json, os, sys
sys.path.insert(0, ".")
import main
for words in json.load(sys.stdin):
    sys.argv = ["main.py", "--config-path", os.path.abspath("recipes_collection"), *words]
    try:
        main.main()
    except BaseException as error:
        print("Their launcher failed:", words[0], repr(error), file=sys.stderr)
"""


def command_line(script: Path, folder: Path) -> list[str]:
    """Returns the words that the script gives to main.py. With no PATH, it can start no program."""
    catch = 'python3() { printf "%s\\0" "${@:2}" >&3; }; python() { python3 "$@"; }; . "$0" 3>&1 >/dev/null'
    env = {**VARIABLES, "PATH": "", "SAGEMAKER_TRAINING_LAUNCHER_DIR": str(folder)}
    done = subprocess.run(
        [shutil.which("bash"), "-c", catch, script], env=env, cwd=folder, capture_output=True, text=True
    )
    return done.stdout.split("\0")[:-1]


def kind_of(script: Path) -> str:
    if found := re.match(r"run_verl_(grpo_rlvr|grpo_rlaif|sft|dpo)", script.name):
        return f"verl {found[1]}"
    if "llmft" in script.name:
        return "llmft dpo" if "dpo" in script.name else "llmft sft"
    return "checkpointless" if "checkpointless" in script.name else script.parent.name


def reasons(error: UsageError) -> str:
    faults = getattr(error, "faults", ())
    return " | ".join(sorted({f"{fault.key}: {fault.problem}"[:150] for fault in faults})) or str(error)[:150]


def flat(tree, prefix=""):
    if not isinstance(tree, dict) or not tree:
        return {prefix: tree}
    return {
        key: value for name, child in tree.items() for key, value in flat(child, f"{prefix}/{name!r}").items()
    }


def for_their_launcher(words: list[str]) -> list[str]:
    """It refuses the `run.name=` of its own verl scripts, and their `cluster.namespace=` on SageMaker."""
    if "cluster=sm_jobs" in words:
        words = [word for word in words if not word.startswith("cluster.namespace=")]
    return [f"recipes.{word}" if word.startswith("run.name=") else word for word in words]


def compare(checkout: Path, rendered: dict[Path, tuple[list[str], Path]], folder: Path) -> Counter:
    lines = [
        [*for_their_launcher(words), f"base_results_dir={folder / str(number)}", "dry_run=true"]
        for number, (words, _) in enumerate(rendered.values())
    ]
    subprocess.run(
        [sys.executable, "-B", "-c", THEIR_LAUNCHER],
        input=json.dumps(lines),
        text=True,
        cwd=checkout,
        check=True,
        stdout=subprocess.DEVNULL,
    )
    runs = enumerate(rendered.items())
    return Counter(
        (kind_of(script), difference(folder / str(number), run)) for number, (script, (_, run)) in runs
    )


def difference(results: Path, run: Path) -> str:
    patterns = ("*/recipe.yaml", "*/k8s_template/verl_config.yaml", "*/*_hydra.yaml")
    if not (file := next((file for pattern in patterns for file in results.glob(pattern)), None)):
        return "their launcher fails"
    names = ("recipe.yaml", "verl_config.yaml", "config.yaml")
    ours = next(path for name in names if (path := run / "training" / name).exists())
    theirs = OmegaConf.create({"base_results_dir": str(results), "recipes": OmegaConf.load(file)})
    # The SageMaker SDK resolves the recipe. For the other back ends, their launcher has done that.
    theirs = OmegaConf.to_container(theirs.recipes, resolve=True)
    if ours.name == "verl_config.yaml":
        theirs = theirs.get("training_config", theirs)
    one, other = flat(theirs), flat(yaml.load(ours.read_text(), yaml.CSafeLoader))
    script = (run / "training/run.sh").read_text()
    one["Ray"], other["Ray"] = file.name == "verl_config.yaml", "ray_node" in script
    if one["Ray"]:
        one["all GPUs"] = SEES_ALL_GPUS in file.with_name("values.yaml").read_text()
        other["all GPUs"] = SEES_ALL_GPUS in script
    differing = sorted(key for key in one | other if repr(one.get(key, ...)) != repr(other.get(key, ...)))
    return f"differs in {', '.join(differing)}" if differing else "equal"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    parser.add_argument("overrides", nargs="*", help="added to each command line")
    parser.add_argument("--every", type=int, default=1, help="take every Nth script")
    parser.add_argument("--skip", type=int, default=0, help="leave out the first scripts, to share the work")
    parser.add_argument("--only", default="", help="a pattern for the scripts' names")
    parser.add_argument("--steps", default="render,translate")
    options = parser.parse_intermixed_args()
    scripts = sorted(options.checkout.glob("launcher_scripts/**/*.sh"))
    scripts = [script for script in scripts if re.search(options.only, script.name)][
        options.skip :: options.every
    ]
    drafter = launching.Drafter(Collection(options.checkout / "recipes_collection"))
    counts = {step: Counter() for step in options.steps.split(",")}
    rendered = {}
    with tempfile.TemporaryDirectory() as scratch:
        for script in scripts:
            words, kind = command_line(script, Path(scratch)), kind_of(script)
            if kind == "custom_script":
                continue  # It has a config folder of its own, and no recipe.
            is_tuning = kind.startswith(("llmft", "verl"))
            for step in ("render", "translate") if is_tuning else ("render",):
                if step not in counts:
                    continue
                more = ["recipes.external_trainer=null"] if step == "translate" else []
                more += [CLAIM] if more and "cluster=k8s" in words else []
                typed = [*words, *options.overrides, *more, "dry_run=true"]
                try:
                    written = launching.write(drafter.draft(list(map(Override.parse, typed))), typed)
                except UsageError as error:
                    counts[step][kind, reasons(error)] += 1
                    continue
                counts[step][kind, f"on {written.target.record.cluster}"] += 1
                if step == "render" and is_tuning:
                    rendered[script] = ([*words, *options.overrides], written.target.folder)
        if "compare" in counts:
            counts["compare"] = compare(options.checkout, rendered, Path(scratch, "theirs"))
    for step, counted in counts.items():
        print(f"\n{step}: {counted.total()} command lines")
        for (kind, outcome), count in sorted(counted.items()):
            print(f"{count:5} {kind:16} {outcome}")


if __name__ == "__main__":
    main()
