"""The README's demo and its example do what it says."""

import os
import re
import shutil
import sys

from tests.e2e.harness.box import CHECKOUT

README = (CHECKOUT / "README.md").read_text()


def test_the_demo_shows_allowed_and_blocked_actions_and_leaves_nothing(box):
    demo = box.write(box.outside / "demo.py", (CHECKOUT / "scripts/demo.py").read_text())
    run, log = box.native(sys.executable, demo, box.program, box.workspace).ok().split("$ pinfold log")
    assert re.findall(r"(?m)^  (allowed|blocked)  ", run) == ["allowed"] * 2 + ["blocked"] * 3
    assert "paste.test" in log and "sandbox.toml" in log
    assert os.listdir(box.workspace) == os.listdir(box.home) == []


def test_the_example_policy_is_valid(box):
    box.policy(re.search(r"(?s)```toml\n(.*?)```", README)[1])
    assert box.run("echo", "started").ok() == "started\n"


def test_the_links_lead_to_files():
    links = re.findall(r"\]\((?!https?:)([^)#]+)", README)
    assert links
    assert [link for link in links if not (CHECKOUT / link).exists()] == []


def test_the_scripts_say_so_when_there_is_no_python_to_use(box):
    box.own(shutil.copytree(CHECKOUT / "scripts", box.workspace / "scripts"))
    for script in ("scripts/demo", "scripts/test"):
        result = box.native(box.path(script), env={"PYTHON": shutil.which("false")})
        assert result.returncode == 1 and "Python 3.11 or later" in result.stderr
