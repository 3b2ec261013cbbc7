import os
import tempfile

import pytest

from tests.support.driver import Driver
from tests.support.testbeds import IN_CI, slurm_cluster

_CONFIG_HOME = tempfile.TemporaryDirectory(prefix="config-home-")

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    # Huge pages save a process that imports torch most of its page faults.
    GLIBC_TUNABLES="glibc.malloc.hugetlb=1",
    HF_HUB_DISABLE_TELEMETRY="1",
    # On some CPUs, importing bitsandbytes asks the hub for this kernel.
    LOCAL_KERNELS="kernels-community/quantization-bitsandbytes=/nonexistent",
    OMP_NUM_THREADS="1",
    RAY_USAGE_STATS_ENABLED="0",
    TOKENIZERS_PARALLELISM="false",
    # No test is to read the site defaults of whoever runs it.
    XDG_CONFIG_HOME=_CONFIG_HOME.name,
)
for name in ("HF_TOKEN", "GIT_TOKEN", "WANDB_API_KEY", "RECIPE_LAUNCHER_SITE", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(name, None)


def is_long(item):
    return bool(item.get_closest_marker("slow") or item.get_closest_marker("cluster"))


def pytest_collection_modifyitems(config, items):
    """Unless a marker expression chooses, the quick tests run, and with CI=true all but the campaigns.

    Files with cluster tests go first and files of quick tests last, so that the workers end together.
    """
    if not config.option.markexpr:
        is_left_out = (lambda item: item.get_closest_marker("campaign")) if IN_CI else is_long
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]
    on_clusters = {item.path for item in items if item.get_closest_marker("cluster")}
    long = {item.path for item in items if is_long(item)}
    items.sort(key=lambda item: (item.path not in on_clusters, item.path not in long))


@pytest.fixture(autouse=True)
def own_environment():
    """Libraries and workloads set variables. No test is to pass or fail by what an earlier one left."""
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


@pytest.fixture
def launcher(tmp_path):
    with Driver(tmp_path) as driver:
        yield driver


@pytest.fixture(scope="module")
def shared_launcher(tmp_path_factory):
    with Driver(tmp_path_factory.mktemp("shared")) as driver:
        yield driver


@pytest.fixture(scope="module")
def slurm():
    """A real four-node cluster, which sbatch and its kin use for the rest of the module."""
    with slurm_cluster() as cluster:
        yield cluster
