"""Work goes on where a project is not one plain folder: behind a link, or with parts that lie elsewhere."""

import re
import shlex

import pytest

from tests.e2e.workloads.test_git import inside, outside, repository  # noqa: F401

pytestmark = [pytest.mark.linux, pytest.mark.machines("plain", "docker")]


def test_a_workspace_keeps_the_name_by_which_the_user_came(box):
    box.write("notes", "mine\n")
    box.write("~/src/other/notes", "closed\n")
    link = box.symlink("~/src/project", box.workspace)
    script = f"pwd; cat {link}/notes; ! cat {link.parent}/other/notes"
    assert inside(box, script, env={"PWD": link}) == f"{link}\nmine\n"
    assert inside(box, "pwd", env={"PWD": link.parent / "other"}) == f"{box.workspace}\n"
