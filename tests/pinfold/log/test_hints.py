from pathlib import Path

import pytest
import tomli

from pinfold.log.hints import PRESET_HOSTS, allow_line
from pinfold.policy.discovery import SHIPPED
from tests.pinfold.log.samples import blocked

TEMPORARY = (
    "a.md.tmp.4117.1767",
    "a.tmp",
    "tmpk2_x9q1z",
    "tmp.Qw3rTy8uIo",
    ".tmpA1b2C3",
    "sedX1b2c3",
    ".a.md.Xy12Zq",
)
LASTING = (
    "a.md",
    "template.py",
    "a.template",
    "tmp",
    "tmpfiles.conf",
    "sedans.md",
    "Cargo.lock",
    "test_Parser",
    "a.Rproj",
)


@pytest.mark.parametrize("name", TEMPORARY + LASTING)
def test_a_temporary_name_gives_way_to_its_folder(name):
    line = allow_line(blocked(f"/data/notes/{name}", "write", cause="unlisted"))
    assert line == "pinfold allow --write /data/notes" + f"/{name}" * (name in LASTING)


@pytest.mark.parametrize(
    "path, opened",
    [
        ("/src/a/.git/objects/f6/816f", "/src/a/.git/objects"),
        ("/src/a/.git/modules/b/objects/pack", "/src/a/.git/modules/b/objects"),
        ("/src/a.git/HEAD", "/src/a.git"),
        ("/src/a/Cargo.toml", "/src/a"),
        ("/src/a/go.mod", "/src/a"),
        ("/src/a/README.md", "/src/a/README.md"),
        ("/go.mod", "/go.mod"),
        ("~/go.mod", "~/go.mod"),
    ],
)
def test_what_a_tool_reads_first_of_a_folder_gives_way_to_it(path, opened):
    path, opened = (it.replace("~", str(Path.home().resolve())) for it in (path, opened))
    assert allow_line(blocked(path, "read", cause="unlisted")) == f"pinfold allow --read {opened}"
    assert allow_line(blocked(path, "read", cause="rule")) == f"pinfold allow --read {path}"


def test_no_hint_opens_all_of_home_or_a_folder_that_a_rule_protects():
    assert allow_line(blocked(f"{Path.home().resolve()}/a.tmp", "write", cause="unlisted")) is None
    assert allow_line(blocked("/w/.git/hooks/a.tmp", "write", cause="rule")) is None


@pytest.mark.parametrize("preset", PRESET_HOSTS)
def test_a_preset_that_is_hinted_allows_those_hosts(preset):
    allowed = tomli.loads(Path(SHIPPED, "presets", f"{preset}.toml").read_text())["network"]["allow"]
    assert set(PRESET_HOSTS[preset]) <= set(allowed)
