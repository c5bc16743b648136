import contextlib

import pytest

from tests.egress.harness import Running
from tests.egress.servers import Server, website


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def start(closing):
    return lambda *arguments, **options: closing(Running(*arguments, **options))


@pytest.fixture
def serve(closing):
    return lambda *arguments, **options: closing(Server(*arguments, **options))


@pytest.fixture
def site(closing):
    return closing(website())
