"""One function merges config layers, overrides, and the patches of manifests and requests."""

from copy import deepcopy

from launcher.settings.dotted import merge, without_nulls


def by_name(item):
    return item["name"]


def test_mappings_merge_by_key_and_any_other_value_replaces():
    under = {"a": {"kept": 1, "list": [1, 2], "unset": 3}, "b": 1, "c": {"d": 1}}
    over = {"a": {"list": [3], "unset": None}, "b": {"new": 1}, "c": 2}
    before = deepcopy((under, over))

    assert merge(under, over) == {"a": {"kept": 1, "list": [3], "unset": None}, "b": {"new": 1}, "c": 2}
    assert (under, over) == before


def test_an_empty_mapping_clears_only_where_that_is_asked_for():
    under = {"a": {"b": 1}, "c": 1}

    assert merge(under, {"a": {}}) == under
    assert merge(under, {"a": {}}, empty_clears=True) == {"a": {}, "c": 1}


def test_a_patch_removes_nulls_and_merges_the_items_of_one_identity():
    pod = {"gone": 1, "args": ["a"], "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}]}
    patch = {"gone": None, "args": ["b"], "env": [{"name": "C"}, {"name": "A", "value": None, "from": "x"}]}

    assert merge(pod, patch, identity=by_name) == {
        "args": ["b"],
        "env": [{"name": "A", "from": "x"}, {"name": "B", "value": "2"}, {"name": "C"}],
    }


def test_manifests_share_no_part_of_their_patch():
    patch = {"labels": {"team": "a"}}
    merge({}, patch, identity=by_name)["labels"]["team"] = "b"

    assert patch == {"labels": {"team": "a"}}


def test_nulls_are_removed_from_sections_at_any_depth():
    assert without_nulls({"a": None, "b": {"c": None, "d": 0}}) == {"b": {"d": 0}}
