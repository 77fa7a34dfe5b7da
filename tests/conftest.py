import pytest
from hypothesis import settings

from support.external_services import MosquittoBroker, require_shared_data

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data():
    """The directory of reference flights, models and logs, beside the checkout."""
    return require_shared_data()


@pytest.fixture
def mosquitto(tmp_path):
    broker = MosquittoBroker(tmp_path)
    broker.start()
    yield broker
    broker.stop()


@pytest.fixture(scope="session", autouse=True)
def isolated_home(tmp_path_factory):
    """Redirect keys and caches from the developer's home to a temporary directory."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(home / "config"))
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        yield
