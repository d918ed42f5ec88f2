"""With --device, pytest runs the tests in on_device/ and no others. Without, it leaves them out.

The two sets never share a process, because the simulated device changes PyTorch for good.
"""

from pathlib import Path

import pytest

ON_DEVICE = Path(__file__).parent / "on_device"


def pytest_addoption(parser):
    parser.addoption("--device", help="run only on_device/, on cuda, cuda:N, simulated or cpu")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_"):
        wanted = (collection_path.parent == ON_DEVICE) == bool(config.getoption("device"))
        return None if wanted else True
    return None


@pytest.fixture(scope="session")
def device(request):
    from devices import device_named

    if not (name := request.config.getoption("device")):
        pytest.fail("Name a device for this test, as in --device=simulated.", pytrace=False)
    return device_named(name)
