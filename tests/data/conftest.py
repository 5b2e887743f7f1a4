import logging
from logging.handlers import BufferingHandler

import pytest

from moediff.data.config import VaeConfig
from moediff.data.encoders.vae import load_vae
from tests.support.vae import save_small_vae


@pytest.fixture(autouse=True)
def indexes(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("cache-home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return home / "moediff/indexes"


@pytest.fixture
def warned():
    """Returns the warnings so far. caplog would miss them once `main` has run in this process."""
    handler, logger = BufferingHandler(capacity=1000), logging.getLogger("moediff.data.workers")
    logger.addHandler(handler)
    yield lambda: [record.getMessage() for record in handler.buffer]
    logger.removeHandler(handler)


@pytest.fixture(scope="session")
def vae(tmp_path_factory):
    return load_vae(VaeConfig(path=str(save_small_vae(tmp_path_factory.mktemp("vae"), scaling=0.18215))))[0]
