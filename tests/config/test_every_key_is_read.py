"""Every key of the schema is read by something: at the top level, in each stage and in each back end."""

import importlib.util
import inspect
import json
import subprocess
import sys
from collections import defaultdict
from typing import get_args

import pytest

from launcher.config.keys import alternatives, is_model
from launcher.planning.schema import LaunchSettings
from launcher.reference.sections import section_keys, variants_of
from launcher.settings.external import ExternalSettings
from launcher.settings.quality_filtering import Filters
from launcher.stages.registry import STAGES
from tests.support.driver import ROOT
from validations.secrets import Secret

pytestmark = pytest.mark.slow

HANDED_ON = {
    # Into the pod's manifest.
    "Toleration": {"key", "effect", "tolerationSeconds"},
    # Into the settings of the workload that does the work.
    "FetchDataset": {"sequence_length"},
    # Read through a variable of no known type, in training/session.py and rlhf/signals.py.
    "CheckpointSettings": {"save_last"},
    **{name: {"start_tolerance"} for name in ("DpoOptions", "GrpoOptions", "PpoOptions")},
}
"""Keys that are read, though not as an attribute that mypy can place."""

PLANTED = """
from validations.types import Settings

class Inner(Settings):
    used: int = 0
    seed: int = 0

class Outer(Settings):
    inner: Inner = Inner()
    used: int = 0

def work(settings: Outer) -> int:
    return settings.inner.used
"""
"""The source reads `seed` and `used` elsewhere, but not on `Inner` and `Outer`."""


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    file = tmp_path_factory.mktemp("planted") / "planted.py"
    file.write_text(PLANTED)
    return file


@pytest.fixture(scope="module")
def reads(planted):
    command = [sys.executable, ROOT / "tests/support/attribute_reads.py", planted]
    return set(map(tuple, json.loads(subprocess.check_output(command))))


def sections(models):
    """Each settings model at any depth, with the keys that it stands under."""
    found = defaultdict(set)

    def visit(annotation, key):
        if is_model(annotation) and key not in found[annotation]:
            found[annotation].add(key)
            for name, field in annotation.model_fields.items():
                visit(field.annotation, name)
        for argument in get_args(annotation):
            visit(argument, key)

    for model in models:
        visit(model, "settings")
    return found


def unread(models, reads, handed_on):
    """A secret is found by its type, and reaches the job as a variable."""
    return sorted(
        f"{model.__name__}.{name}"
        for model, keys in sections(models).items()
        for owners in [
            [f"{base.__module__}.{base.__name__}" for base in model.__mro__] + [f".{k}" for k in keys]
        ]
        for name, field in model.model_fields.items()
        if not any((owner, name) in reads for owner in owners)
        and name not in handed_on.get(model.__name__, ())
        and Secret not in alternatives(field.annotation)
    )


def taken_by_datatrove():
    """Each section of `filters` gives its keys to the filter of its name."""
    from datatrove.pipeline import filters

    taken = {"Filters": set()}
    for key, field in Filters.model_fields.items():
        name = field.annotation.__name__
        taken[name] = {"enabled", *inspect.signature(getattr(filters, f"{name}Filter")).parameters}
        taken["Filters"].add(key)
    return taken


def test_every_key_is_read(reads):
    own = [model for key in section_keys(STAGES.built_in) for model in variants_of(key)]
    models = [LaunchSettings, ExternalSettings, *own]
    assert sum(len(model.model_fields) for model in sections(models)) > 500
    assert unread(models, reads, HANDED_ON | taken_by_datatrove()) == []


def test_a_key_is_found_out_though_its_name_is_read_elsewhere(reads, planted):
    spec = importlib.util.spec_from_file_location("planted", planted)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert unread([module.Outer], reads, {}) == ["Inner.seed", "Outer.used"]
