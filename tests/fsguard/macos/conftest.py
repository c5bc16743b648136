import tempfile
from pathlib import Path

import pytest

from tests.fsguard.macos.standins.mac import Mac


@pytest.fixture(scope="session")
def stand_ins(scratch_space, need):
    return Mac(Path(tempfile.mkdtemp(prefix="", dir=scratch_space)), need("gcc"))


@pytest.fixture
def mac(stand_ins):
    return stand_ins.reset()
