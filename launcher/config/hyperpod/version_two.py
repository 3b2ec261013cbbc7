"""Applies what is special about the LLMFT and verl recipes of version 2, before their own trainer gets them."""

from collections.abc import Iterator, Mapping

from launcher.agent import contract
from launcher.config.hyperpod.recipes import ENTRY_KEYS, is_usual_entry
from launcher.config.hyperpod.spellings import back_end
from launcher.config.overrides import Override
from launcher.settings.base import EXTERNAL_KEY
from launcher.settings.dotted import Tree, get, has, is_under, merge, pop, put
from launcher.settings.external import OUTPUT_KEYS, TRAINER_CONFIG, uses_ray
from validations.errors import Fault, suggest
from validations.types import unspell

_READ_BY_US = ("run", "needs", EXTERNAL_KEY, "trainer.num_nodes", "trainer.devices")
SAGEMAKERS_OUTPUT = "/opt/ml/model"
_STAGES_OUTPUT = f"${{oc.env:{contract.OUTPUT_DIR}}}"
_SET_BY_SCRIPTS = {"cluster.container_mounts": "slurm", "cluster.namespace": "k8s"}
_EMPTY = (None, "", [None], {"0": None})
_SHAPE = (
    ("trainer.num_nodes", f"{TRAINER_CONFIG}.trainer.nnodes", "ray_cluster.worker_nodes.replicas"),
    ("trainer.devices", f"{TRAINER_CONFIG}.trainer.n_gpus_per_node", "ray_cluster.worker_nodes.gpu"),
)
"""Each row has one number as the job, verl and KubeRay spell it."""


def mistyped_keys(recipe: Tree, typed: Mapping[str, Override], section: str) -> Iterator[Fault]:
    """Refuses a key that the recipe lacks unless it has a `+`, as Hydra does. The trainer would pass it over."""
    for key, override in typed.items():
        if override.prefix or has(recipe, key) or is_under(key, _READ_BY_US):
            continue
        path = key.split(".")
        depth = next(depth for depth in range(len(path)) if not has(recipe, ".".join(path[: depth + 1])))
        if isinstance(siblings := get(recipe, ".".join(path[:depth])), dict) and not path[depth].isdigit():
            cure = f"{suggest(path[depth], map(str, siblings), most=0)} To add it, write +{section}.{key}=..."
            yield Fault(f"{section}.{key}", "the recipe has no such key", cure.strip())


def move_into_recipe(tree: Tree) -> None:
    """Moves the keys that their command lines set beside the recipe."""
    if name := pop(tree, "run.name"):
        put(tree, "recipes.run.name", name)
    if isinstance(changes := pop(tree, "rlConfig.verlArgs"), dict):
        tree["recipes"] = merge(tree["recipes"], {TRAINER_CONFIG: changes})
    for emptied in ("run", "rlConfig"):
        if tree.get(emptied) == {}:
            del tree[emptied]


def drop_for_other_clusters(tree: Tree) -> list[str]:
    """Drops the keys that their scripts set whatever the back end, and returns warnings."""
    cluster = back_end(get(tree, "cluster.cluster_type"))
    foreign = [key for key, owner in _SET_BY_SCRIPTS.items() if cluster != owner]
    return [f"{key} has no effect on {cluster}." for key in foreign if pop(tree, key) not in _EMPTY]


def agree_on_shape(recipe: Tree, typed: Mapping[str, Override], section: str) -> Iterator[Fault]:
    """Gives the job and verl the same nodes and GPUs. If they differed, verl would wait for ever or leave some idle."""
    for keys in _SHAPE:
        job, verl, _ = keys
        given = {key: unspell(get(recipe, key)) for key in keys if key in typed and typed[key].text}
        if len(set(map(str, given.values()))) > 1:
            first, *others = given
            problem = f"contradicts {' and '.join(f'{section}.{key}={given[key]}' for key in others)}"
            yield Fault(f"{section}.{first}", problem, "Set one of them; the others follow", given[first])
            continue
        in_file = [get(recipe, key) for key in ((verl, job) if uses_ray(recipe) else (job, verl))]
        wanted = next((value for value in (*given.values(), *in_file) if value is not None), None)
        for key in () if wanted is None else (job, verl) if given else (job,):
            put(recipe, key, int(str(wanted)) if str(wanted).isdigit() else wanted)


def choose_start(tree: Tree, section: str, typed: Mapping[str, Override]) -> Iterator[Fault]:
    """Leaves the start to the image on SageMaker, as HyperPod does, unless the user has named code of their own."""
    key, how = f"{EXTERNAL_KEY}.image_entry_point", tree[section][EXTERNAL_KEY]
    if not isinstance(how, dict):
        return
    is_usual = all(is_usual_entry(str(how[name])) for name in ENTRY_KEYS if how.get(name))
    is_usual &= not (get(tree, "git.repo_url_or_path") or how.get("install"))
    can = is_usual and get(tree, "cluster.cluster_type") == "sm_jobs"
    wanted = unspell(get(tree[section], key))
    if wanted is True and key in typed and not can:
        problem = "needs SageMaker, and would not run code that git.* names"
        yield Fault(f"{section}.{key}", problem, "Remove it", True)
    elif not can and key not in typed:
        pop(tree[section], key)
    elif wanted is None:
        put(tree[section], key, can)


def keep_output(tree: Tree, section: str, trainer: str) -> None:
    """Sends the trainer's output to the stage's folder, if it would otherwise go with the job's container."""
    key = f"{section}.{OUTPUT_KEYS[trainer]}"
    if get(tree, "cluster.cluster_type") == "sm_jobs":
        is_by_image = unspell(get(tree, f"{section}.{EXTERNAL_KEY}.image_entry_point"))
        # An image's entry point may not resolve variables. In its job, the two are one folder.
        if is_by_image and get(tree, key) in (None, "", _STAGES_OUTPUT):
            put(tree, key, SAGEMAKERS_OUTPUT)
        put(tree, key, get(tree, key) or _STAGES_OUTPUT)
    elif str(get(tree, key) or SAGEMAKERS_OUTPUT).rstrip("/") == SAGEMAKERS_OUTPUT:
        put(tree, key, _STAGES_OUTPUT)


def refuse_elastic(recipe: Tree, section: str) -> Iterator[Fault]:
    if unspell(get(recipe, key := "elastic_policy.is_elastic")):
        cure = (
            f"Set it to false. On Slurm, {section}.{EXTERNAL_KEY}=null {section}.trainer.num_nodes=2-4 "
            "trains on the nodes that are free"
        )
        yield Fault(f"{section}.{key}", "needs the HyperPod training operator", cure, True)


def run_as_the_images_user(tree: Tree) -> list[str]:
    """Names no user for the pods, as HyperPod names none: the recipes write to /opt/ml. Returns warnings."""
    if get(tree, "cluster.cluster_type") != "k8s":
        return []
    key, patch = "cluster.run_as_user", "cluster.pod_patch.securityContext.runAsUser"
    if (user := unspell(get(tree, key))) is not None:
        if user != 0 and get(tree, patch) is None:
            pop(tree, patch)  # A saved config has it from the lines below.
        return []
    put(tree, key, 0)  # This lifts the limits that are meant for the user 1000.
    put(tree, patch, get(tree, patch))
    return [
        f"{key} is not set, so the pods run as the image's own user, as HyperPod's do, and that may be root. "
        "They are not privileged."
    ]


def refuse_their_image(tree: Tree) -> Iterator[Fault]:
    if "/hyperpod-recipes" in (image := str(tree.get("container"))):
        yield Fault(
            "container", "is AWS's image, which lacks our trainer's libraries", "Add container=null", image
        )


def take_this_machine(
    tree: Tree, section: str, typed: Mapping[str, Override], *, keeps_instance: bool
) -> None:
    """Drops the hardware that the files name for a cluster. The global batch stays, and so does what is learned."""
    for keys in _SHAPE:
        if not typed.keys() & keys:
            pop(tree, f"{section}.{keys[0]}")
    if not keeps_instance:
        tree.pop("instance_type", None)
