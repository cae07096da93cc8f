import pytest
from harness import Daemon
from served import Model


@pytest.fixture(scope="session")
def home():
    """A daemon, with a cache in which files are prepared."""
    with Daemon("cpu", "interpret") as daemon:
        yield daemon


@pytest.fixture(scope="session")
def llama(home):
    return Model(home, "llama", "--context", "128", "--together", "4")
