"""The libraries still have the private names that we use. An override of a name that has gone would do nothing."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
import trl
from transformers import core_model_loading, modeling_utils
from transformers.utils import hub, output_capturing

from launcher.workloads import transformers_internals
from launcher.workloads.rlhf import trl_internals

WORKLOADS = Path(transformers_internals.__file__).parent
MODELS = [
    core_model_loading,
    output_capturing,
    *transformers.PreTrainedModel.__mro__[:-1],
    transformers.PreTrainedConfig,
]
SOURCES = {
    transformers_internals: [transformers.Trainer, transformers.TrainingArguments, hub.cached_files, *MODELS],
    trl_internals: [trl.DPOTrainer, trl.GRPOTrainer],
}
# These look public, but no documentation promises them.
UNDOCUMENTED = {
    transformers_internals: {"is_distributed_loading_by_transformers", "should_save_on_this_rank"},
    trl_internals: set(),
}


def private_names(text):
    return set(re.findall(r"(?<!\w)_[a-z]\w+", text))


@pytest.fixture(scope="module")
def library_words():
    files = {module: {inspect.getsourcefile(part) for part in parts} for module, parts in SOURCES.items()}
    return {
        module: {word for file in own for word in re.findall(r"\w+", Path(file).read_text(encoding="utf-8"))}
        for module, own in files.items()
    }


@pytest.mark.parametrize("module", SOURCES, ids=lambda module: module.__name__.rpartition(".")[2])
def test_the_library_has_each_private_name(module, library_words):
    used = private_names(inspect.getsource(module)) - {"_is_sharded"} | UNDOCUMENTED[module]
    assert used - library_words[module] == set()


def test_zero3_can_be_set_aside():
    assert callable(modeling_utils.set_zero3_state)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (transformers_internals.ExternallyManaged, transformers.Trainer),
        (transformers_internals.MovesOwnBatches, transformers.Trainer),
        (trl_internals.DpoBase, trl.DPOTrainer),
        (trl_internals.GrpoBase, trl.GRPOTrainer),
    ],
)
def test_each_override_replaces_a_method_and_takes_its_arguments(ours, theirs):
    for name in private_names(" ".join(vars(ours))):
        parameters = inspect.signature(getattr(theirs, name)).parameters.values()
        positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        inspect.signature(getattr(ours, name)).bind(*positional)


def test_no_other_module_touches_a_private_name_of_a_trainer_or_a_model():
    owners = (trl.DPOTrainer, trl.GRPOTrainer, transformers.PreTrainedModel, transformers.PreTrainedConfig)
    theirs = private_names(" ".join(name for owner in owners for name in dir(owner)))
    theirs -= set(dir(torch.nn.Module))
    # Trainium's trainer is optimum-neuron's, which its own tests read.
    files = [file for file in WORKLOADS.rglob("*.py") if not re.search(r"_internals|/neuron/", str(file))]
    found = {
        f"{file.name}: {name}"
        for file in files
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        for name in _members(node)
        if name in theirs
    }
    assert found == set()


def _members(node):
    if isinstance(node, ast.ClassDef) and node.bases:
        return [member.name for member in node.body if isinstance(member, ast.FunctionDef)]
    return [node.attr] if isinstance(node, ast.Attribute) else []
