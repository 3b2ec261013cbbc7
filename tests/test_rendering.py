import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from launcher.rendering import to_yaml
from tests.support import awkward

TEXT = st.sampled_from([*awkward.VALUES, "k" * 200, "a\n\n  b\n", "x\u2028y", "- a", "a: 0"])
LEAVES = TEXT | st.none() | st.booleans() | st.integers(0, 1) | st.sampled_from([0.0, 1.0, 1e-5])
TREES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=4)
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.dictionaries(TEXT, st.dictionaries(TEXT, TREES, max_size=4) | TREES, max_size=4))
def test_yaml_put_together_from_remembered_sections_reads_back_the_same(data):
    assert repr(yaml.safe_load(to_yaml(data))) == repr(data)
