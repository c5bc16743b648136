import os

import pytest

from pinfold import places
from pinfold.errors import PinfoldError


def test_xdg_variables_count_only_when_absolute():
    assert places.state_folder({"HOME": "/h", "XDG_STATE_HOME": "/s"}) == "/s/pinfold"
    assert places.state_folder({"HOME": "/h", "XDG_STATE_HOME": "s"}) == "/h/.local/state/pinfold"
    assert places.cache_folder({"HOME": "/h"}) == "/h/.cache/pinfold"
    with pytest.raises(PinfoldError, match="Set HOME"):
        places.state_folder({})


def test_a_key_tells_workspaces_apart_and_sees_through_links(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a/app")
    key = places.workspace_key(f"{tmp_path}/a/app")
    assert key.startswith("app-")
    assert key == places.workspace_key(f"{tmp_path}/link")
    assert key != places.workspace_key(f"{tmp_path}/b/app")


@pytest.mark.parametrize("name", ["..x", "é" * 100, "a.b c", "\udcff", "x" * 255])
def test_a_key_is_a_short_plain_name(name):
    key = places.workspace_key(f"/nowhere/{name}")
    assert key.isascii() and key.replace("-", "").isalnum() and len(key) <= 45


def test_every_new_folder_is_private(tmp_path):
    places.make_private(f"{tmp_path}/a/b")
    assert [os.stat(tmp_path / name).st_mode & 0o777 for name in ("a", "a/b")] == [0o700, 0o700]
