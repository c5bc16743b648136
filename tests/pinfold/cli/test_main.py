"""The manual agrees with the command line, and `run` loads no feature that it does not use."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pinfold
from pinfold.cli.commands import COMMANDS
from pinfold.cli.commands.completion import actions_of
from pinfold.policy import layers
from pinfold.srt.reading import KEYS as SRT_KEYS

ROOT = Path(__file__).parents[3]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_in_the_reference(name):
    sections = dict(part.split("\n", 1) for part in page("commands").split("\n## "))
    named = set(re.findall(r"`(-[-a-z]+)", sections[name] + sections["Policy flags"]))
    assert {flag for action in actions_of(name) for flag in action.option_strings} - named == {"-h", "--help"}


@pytest.mark.parametrize("name", ["limits", "teams", "undo"])
def test_the_examples_load(name):
    examples = re.findall(r"```toml\n(.*?)```", page(name), re.DOTALL)
    assert examples and all(layers.parse(example.encode(), name) for example in examples)


def test_every_public_name_and_srt_key_is_documented():
    assert all(getattr(pinfold, name) and f"`{name}`" in page("api") for name in pinfold.__all__)
    assert [key for key in SRT_KEYS if f"{key.rpartition('.')[2]}`" not in page("srt")] == []


def test_run_imports_no_unused_feature():
    source = "import sys, pinfold.cli.commands.running, pinfold.run.supervision; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", source], cwd=ROOT, text=True).split())
    features = ("api", "doctor", "learn", "reports", "review", "run.limits", "srt", "undo")
    assert all(importlib.util.find_spec(f"pinfold.{name}") for name in features)
    assert "pinfold.log.writer" in loaded
    assert loaded.isdisjoint({"psutil", "asyncio", "tomlkit", *(f"pinfold.{name}" for name in features)})
