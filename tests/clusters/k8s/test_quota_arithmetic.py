"""Which stages a quota can never hold."""

import pytest

from launcher.clusters.k8s.quota import excess, excess_in_refusal

GPUS = "requests.nvidia.com/gpu"
POD = {
    "spec": {"priorityClassName": "low", "containers": [{"resources": {"limits": {"nvidia.com/gpu": "8"}}}]}
}
TOO_MANY = f"it needs 2 nodes x 8 = 16 {GPUS}, and the quota team allows 12 in all"


def of_priority(operator, name):
    rule = {"scopeName": "PriorityClass", "operator": operator, "values": [name]}
    return {"scopeSelector": {"matchExpressions": [rule]}}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, TOO_MANY),
        ({"scopes": ["NotTerminating"]}, TOO_MANY),
        (of_priority("In", "low"), TOO_MANY),
        (of_priority("In", "high"), None),
        (of_priority("NotIn", "low"), None),
        ({"scopes": ["Terminating"]}, None),
        ({"hard": {GPUS: "16", "limits.nvidia.com/gpu": "1"}}, None),
    ],
)
def test_all_nodes_count_against_each_quota_that_applies(spec, expected):
    quota = {"metadata": {"name": "team"}, "spec": {"hard": {GPUS: "12"}} | spec}
    assert excess([quota], POD, 2) == expected


def test_the_servers_refusal_tells_a_quota_that_is_too_small_from_one_that_is_full():
    refusal = f"exceeded quota: team, requested: {GPUS}=8, used: {GPUS}=8, limited: {GPUS}=12"
    assert excess_in_refusal(refusal, 1) is None
    assert excess_in_refusal(refusal, 2) == TOO_MANY
