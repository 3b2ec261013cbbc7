from launcher.config.keys import all_keys
from launcher.planning.schema import LaunchSettings
from launcher.settings.training import TrainingSettings
from scripts.key_page import key_page, sections
from tests.support.driver import ROOT


def test_the_page_is_current():
    is_current = (ROOT / "docs/keys.md").read_text() == key_page()
    assert is_current, "run `make docs`"


def test_every_key_has_a_description():
    bare = [
        f"{heading}: {key.name}"
        for heading, keys in sections()
        for key in keys
        if not key.meaning and key.same_as is None
    ]
    assert bare == []


def test_no_key_is_missing_and_shared_ones_are_described_once():
    (_, top), (_, recipe), *_ = sections()
    for model, listed in ((LaunchSettings, top), (TrainingSettings, recipe)):
        named = {".".join(key.name.split(".")[:n]) for key in listed for n in range(1, 9)}
        assert set(all_keys(model)) <= named
    assert key_page().count("The peak learning rate.") == 1
