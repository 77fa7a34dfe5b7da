import pytest
from playwright.sync_api import expect, sync_playwright

from support.drones import FakeDrone, PageClient, make_station
from support.external_services import require_program

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def chromium():
    path = require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def simulated_network(monkeypatch):
    """Make a station treat every loopback address except 127.0.0.1 as open to the network."""
    monkeypatch.setattr(
        "skytally.ground.transport.is_network_address", lambda address: address != "127.0.0.1"
    )


@pytest.fixture
def station(tmp_path):
    with make_station(tmp_path / "station") as station:
        yield station


@pytest.fixture
def page(station):
    return PageClient(station.url)


@pytest.fixture
def drone(station, tmp_path):
    with FakeDrone(tmp_path / "flights", station.broker_url) as drone:
        yield drone
