"""These run under `make test`, which starts the daemon and the mock sites."""

import os
import time
from importlib.metadata import version
from urllib.parse import urlsplit

import httpx
import pytest
from e2b import Sandbox

for setting in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"):
    assert urlsplit(os.environ.get(setting, "")).hostname == "127.0.0.1", f"{setting} is not local"

URL = os.environ["E2B_API_URL"]
IS_OLD = version("e2b") == "2.21.1"
new_only = pytest.mark.skipif(IS_OLD, reason="2.21.1 has no such call")


def eventually(probe):
    deadline = time.monotonic() + 120
    while not probe():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def control(method, path, **options):
    headers = {"X-API-Key": os.environ["E2B_API_KEY"]}
    return httpx.request(method, URL + path, headers=headers, timeout=120, **options)


def call_native(method, route, **options):
    headers = {"Authorization": f"Bearer {os.environ['E2B_API_KEY']}"}
    reply = httpx.request(method, f"{URL}/v1/{route}", headers=headers, timeout=120, **options)
    return reply.raise_for_status()


def native(route):
    return call_native("GET", route).json()["data"]


@pytest.fixture
def create():
    made = []

    def create(*arguments, **options):
        made.append(Sandbox.create(*arguments, **options))
        return made[-1]

    yield create
    for sandbox in made:
        sandbox.kill()


@pytest.fixture
def sandbox(create):
    return create()
