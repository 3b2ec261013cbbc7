import pytest

from tests.support.sagemaker import moto_service


@pytest.fixture(scope="module")
def moto():
    with moto_service():
        yield


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
        yield
