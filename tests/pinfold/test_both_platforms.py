"""Every example, and every policy in the docs, finds a wall on Linux and on a Mac without the gate."""

import re
import sys
from pathlib import Path

import pytest

from pinfold.loading import load_settings
from pinfold.policy.options import Options
from pinfold.run import seatbelt, walls
from tests.fsguard.macos.fakes.seatbelt import Profile

ROOT = Path(__file__).parents[2]
POLICIES = {path.name: path.read_text() for path in sorted(ROOT.glob("configs/examples/*.toml"))} | {
    f"{page.name}-{number}": text
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for number, text in enumerate(re.findall(r"(?s)```toml\n(.*?)```", page.read_text()))
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    system = seatbelt.SYSTEM._replace(sandbox_exec=sys.executable, gate=str(tmp_path / "no-gate"))
    monkeypatch.setattr(seatbelt, "SYSTEM", system)
    for name in ("work", "home/.config/pinfold"):
        (tmp_path / name).mkdir(parents=True)

    def load(text):
        place = "managed.toml" if "[managed]" in text else "home/.config/pinfold/config.toml"
        (tmp_path / place).write_text(text)
        environ = {"HOME": str(tmp_path / "home"), "PATH": "/usr/bin:/bin"}
        return load_settings(
            Options(), environ, str(tmp_path / "work"), managed=str(tmp_path / "managed.toml")
        )

    return load


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.heavy
def test_a_documented_policy_suits_both_platforms(load, name):
    settings = load(POLICIES[name])
    assert walls.describe(settings).name and seatbelt.describe(settings).why.startswith("alone")
    if name.endswith(".toml"):
        assert Profile(seatbelt.profile_text(settings)).allows("process-exec", "/usr/bin/git")


@pytest.mark.parametrize(
    ("more", "ports"), [("", {None}), ("network = {allow = ['localhost:1'], deny = ['localhost:2']}", {1})]
)
def test_local_ports_opens_a_macs_loopback_only_and_yields_to_a_denial(load, more, ports):
    settings = load(f"macos.allow = ['local-ports']\n{more}")
    assert seatbelt.needs_of(settings).reachable_ports == ports
    assert settings.hosts.decide("localhost", 8000).action != "allow"


def test_a_managed_policy_can_insist_on_the_audit_of_reads(load):
    with pytest.raises(seatbelt.WallError, match=r"audit\.reads"):
        seatbelt.describe(load("audit.reads = true\n[managed]\nforbid = ['accept-loss']"))
