"""Real savers on real Postgres. test/python/operator.ts runs the sweeps and `serve`."""

import json
import os
import subprocess
import threading
from pathlib import Path

import pytest

from support import Site

PROJECT = Path(__file__).parents[2]


def pytest_configure():
    for name in [*os.environ]:
        if name.startswith(("PG", "LANGSMITH_", "LANGCHAIN_", "LANGGRAPH_", "COLDTHREAD_URL", "COLDTHREAD_TOKEN")):
            del os.environ[name]


@pytest.fixture(scope="session")
def open_site():
    command = ["node", "--import", "tsx", "test/python/operator.ts"]
    turn = threading.Lock()
    with subprocess.Popen(command, cwd=PROJECT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as operator:

        def send(**order):
            with turn:
                print(json.dumps(order), file=operator.stdin, flush=True)
                answer = json.loads(operator.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer.get("value")

        yield lambda **settings: Site(send, settings)


@pytest.fixture(scope="session")
def site(open_site):
    """Shared, so each test keeps to threads of its own."""
    return open_site()


@pytest.fixture(scope="session")
def guarded_site(open_site):
    return open_site().guard()


@pytest.fixture
def thread(request):
    """An id of the test's own, which no URL path could carry."""
    return f"../{request.node.name}?é#%"
