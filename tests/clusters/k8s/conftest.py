import pytest

from tests.support.kubernetes import kubernetes_cluster, selector
from tests.support.pod_hub import PodHub


@pytest.fixture(scope="module")
def k8s():
    with kubernetes_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def write(k8s, shared_launcher):
    def write(script, *overrides, key="training_cfg", site=None):
        code = shared_launcher.script(script, key)
        return shared_launcher.dry_run(*(site or k8s.overrides()), *code, *overrides)

    return write


@pytest.fixture
def hub(k8s, write):
    hub = PodHub(k8s, write)
    yield hub
    k8s.kubectl("delete", "jobs", "-l", selector(hub.run), "--wait=false")
