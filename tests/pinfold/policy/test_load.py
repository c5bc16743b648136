"""Discovery, the order of layers, and all settings but paths."""

import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pinfold.loading import load_for_proxy
from pinfold.policy.options import Options
from pinfold.policy.queries import verdict_on


def test_the_workspace_is_the_policys_folder_else_the_checkout_else_the_current_one(project):
    project.mkdir("a/b")
    assert project.load(cwd="a/b").workspace == str(project.workspace)
    project.trust("", cwd="a")
    assert project.load(cwd="a/b").workspace == str(project.path("a"))
    assert project.load(cwd=project.mkdir("~/plain")).workspace == str(project.path("~/plain"))


@pytest.mark.parametrize("folder", ["~/", "~/..", "/"])
def test_a_workspace_that_holds_home_must_be_asked_for(project, folder):
    assert "--allow-write" in project.refusal(cwd=folder)
    assert project.action(project.load(cwd=folder, allow_writes=(".",)), "write", "~/x") == "allow"
    assert load_for_proxy(Options(), project.environ, str(project.path(folder))).hosts.rules == ()


def test_config_stands_in_for_both_files_and_is_trusted(project):
    project.write("sandbox.toml", 'network.allow = ["a.test"]')
    project.write("sandbox.local.toml", 'network.allow = ["b.test"]')
    named = project.write("~/named.toml", 'network.allow = ["c.test"]\nfilesystem.deny_write = ["./x"]')
    loaded = project.load(config=str(named))
    assert [rule.host for rule in loaded.hosts.rules] == ["c.test"]
    assert project.action(loaded, "write", "x") == "deny"
    assert "absent.toml" in project.refusal(config="absent.toml")


def test_the_last_layer_settles_a_setting(project):
    project.user('mode = "strict"\napproval.timeout = "1.5h"')
    assert project.load().guard.files.mode == "strict"
    assert project.load('mode = "permissive"').guard.files.mode == "permissive"
    project.write("sandbox.local.toml", 'mode = "compat"')
    assert project.load().guard.files.mode == "compat"
    assert project.load(mode="strict").guard.files.mode == "strict"
    assert project.load().approval == ("ask", 5400)


def test_a_managed_setting_is_the_widest_allowed(project):
    project.managed.write_text('mode = "compat"\napproval.policy = "never"\naudit.reads = true')
    loaded = project.load('approval.policy = "ask"\naudit.reads = false', mode="permissive")
    assert (loaded.guard.files.mode, loaded.approval.policy) == ("compat", "never")
    assert loaded.guard.audit_reads
    assert project.load(mode="strict").guard.files.mode == "strict"


def test_network_settings(project):
    project.environ["AGENT"] = str(project.path("~/agent.sock"))
    loaded = project.load("""
        [network]
        expose = [8080, { match = 3000, reason = "Preview" }, 8080]
        private = ["*.Corp.test"]
        hosts = { "API.test" = "127.0.0.2" }
        sockets = ["$AGENT", "$UNSET"]
        after_secret_read = "ask"
        after_secret_read_allow = ["model.test"]
    """)
    assert loaded.expose == (3000, 8080)
    assert (loaded.hosts.private, loaded.hosts.fixed) == ({"*.corp.test"}, {"api.test": "127.0.0.2"})
    assert [rule.path for rule in loaded.guard.sockets] == [bytes(project.path("~/agent.sock"))]
    assert "$UNSET is not set" in loaded.notes[0]
    assert loaded.after_secret_read.action == "ask"
    assert loaded.after_secret_read.exempt.decide("model.test", 443).action == "allow"
    assert project.action(loaded, "host", "model.test") == "deny"


def test_only_the_managed_file_makes_exceptions_to_its_own_narrowing(project):
    project.managed.write_text(
        'network.after_secret_read = "deny"\nnetwork.after_secret_read_allow = ["a.test"]'
    )
    narrowing = project.load('network.after_secret_read_allow = ["b.test"]').after_secret_read
    assert (narrowing.action, [rule.host for rule in narrowing.exempt.rules]) == ("deny", ["a.test"])


@pytest.mark.parametrize("mode", ["strict", "compat", "permissive"])
def test_the_baselines_commands(project, mode):
    loaded = project.load(mode=mode)
    for command in ("sudo ls", "su -", "nmap", "nc -l 1", "chmod -R 777 x", "apt-get -y install x"):
        assert project.action(loaded, "exec", command) == "deny"
    for command in ("ls", "chmod 755 x", "nc ok.test 1", "apt-get --version"):
        assert project.action(loaded, "exec", command) == "allow"


def test_a_command_rules_path_is_expanded(project):
    loaded = project.load('commands.ask = [{ match = "*", path = "~/Downloads" }]', allow_reads=("~",))
    assert project.action(loaded, "exec", str(project.write("~/Downloads/tool"))) == "ask"
    assert project.action(loaded, "exec", str(project.write("~/tool"))) == "allow"


@pytest.mark.promise(3)
def test_only_named_variables_are_passed(project):
    project.environ.update(TOKEN="dummy", APP_A="1", LC_ALL="C", EXTRA="2", TMPDIR="/somewhere")
    text = 'env.pass = ["APP_*"]\nenv.set = { A = "$TOKEN", B = "$PINFOLD_CACHE/b" }'
    loaded = project.load(text, env=("EXTRA", "C=x=y"))
    expected = {"APP_A": "1", "LC_ALL": "C", "EXTRA": "2", "A": "$TOKEN", "C": "x=y"}
    assert expected.items() <= loaded.environment.items()
    assert loaded.environment["B"] == f"{loaded.cache}/b"
    assert not {"TOKEN", "TMPDIR"} & set(loaded.environment)


def test_only_its_exact_name_brings_back_the_hosts_cache(project):
    project.environ.update(PIP_CACHE_DIR="/host/pip", GOCACHE="/host/go", TMPDIR="/somewhere")
    assert "PIP_CACHE_DIR" not in project.load('env.pass = ["*", "GOCACHE"]').environment
    loaded = project.load(allow_reads=("~",))
    assert loaded.environment["PIP_CACHE_DIR"] == f"{loaded.cache}/pip"
    assert loaded.environment["GOCACHE"] == "/host/go"
    assert "TMPDIR" not in loaded.environment


def test_a_users_presets_can_name_each_other(project):
    project.write("~/.config/pinfold/presets/one.toml", 'presets = ["two"]\nnetwork.deny = ["a.test"]')
    project.write("~/.config/pinfold/presets/two.toml", 'presets = ["one"]\nnetwork.allow = ["b.test"]')
    loaded = project.load('presets = ["one"]\nnetwork.allow = ["a.test"]')
    assert sorted(loaded.presets) == ["one", "two"]
    assert loaded.hosts.decide("b.test", 443)[:3] == ("allow", "b.test", "preset two")
    assert project.action(loaded, "host", "a.test") == "allow"
    assert "`two`" in project.refusal(presets=("twoo",))


def test_the_users_own_flags_and_presets_make_exceptions_to_the_users_file(project):
    project.user('network.deny = ["*"]')
    project.write("~/.config/pinfold/presets/tool.toml", 'network.allow = ["tool.test"]')
    assert project.action(project.load('presets = ["tool"]'), "host", "tool.test") == "deny"
    loaded = project.load(presets=("tool",), allow_hosts=("flag.test",))
    assert {project.action(loaded, "host", host) for host in ("tool.test", "flag.test")} == {"allow"}


TARGETS = {
    "host": ("network", ["*", "*.a.test", "*.b.a.test", "c.b.a.test", "c.b.a.test:443"], "c.b.a.test"),
    "exec": ("commands", ["*", "tool", "tool run", "tool run -f"], "tool run -f"),
    "read": ("filesystem", ["~/d", "~/d/*", "~/d/e", "~/**/f", "~/d/e/f"], "~/d/e/f"),
    "write": ("filesystem", ["~/d", "~/d/*", "~/d/e", "~/**/f", "~/d/e/f"], "~/d/e/f"),
}


def policy_text(kind, rules):
    """`rules` pairs actions with indexes into the kind's patterns, all of which match its target."""
    section, patterns, _ = TARGETS[kind]
    lists = {}
    for action, index in rules:
        name = action if section != "filesystem" else kind if action == "allow" else f"{action}_{kind}"
        lists.setdefault(name, []).append(patterns[index % len(patterns)])
    return "".join(f"{section}.{name} = {matches}\n" for name, matches in lists.items())


RULES = st.lists(st.tuples(st.sampled_from(["allow", "ask", "deny"]), st.integers(0, 4)), max_size=4)
seeded = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@seeded
@given(st.sampled_from(sorted(TARGETS)), st.booleans(), st.integers(0, 4), st.tuples(*[RULES] * 4))
def test_no_lower_layer_reopens_a_denial(project, kind, is_managed, denied, others):
    user, preset, repo, local = (policy_text(kind, rules) for rules in others)
    denial = policy_text(kind, [("deny", denied)])
    project.managed.write_text(denial if is_managed else "")
    project.user(user if is_managed else denial)
    project.write("~/.config/pinfold/presets/extra.toml", preset)
    project.write("sandbox.local.toml", local)
    flags = {"allow_hosts": ("c.b.a.test:443",), "allow_writes": ("~/d/e/f",)} if is_managed else {}
    loaded = project.load(f'mode = "permissive"\npresets = ["extra"]\n{repo}', **flags)
    assert project.action(loaded, kind, TARGETS[kind][2]) == "deny"


@seeded
@given(st.sampled_from(sorted(TARGETS)), RULES, RULES, RULES, RULES)
def test_a_change_that_needs_no_trust_loosens_no_verdict(project, kind, user, kept, dropped, added):
    project.user(policy_text(kind, user))
    before = project.action(project.load(policy_text(kind, kept + dropped[:1])), kind, TARGETS[kind][2])
    project.write("sandbox.toml", policy_text(kind, added[:1] + kept[::-1]))
    if not project.widenings():
        order = ["allow", "ask", "deny"]
        assert order.index(project.action(project.load(), kind, TARGETS[kind][2])) >= order.index(before)


def test_loading_imports_nothing_heavy(project, git):
    project.trust('network.allow = ["ok.test"]')
    program = (
        "import os, sys; known = set(sys.modules); from pinfold import loading;"
        "loading.load_settings(loading.Options(), os.environ, sys.argv[1]); print(*set(sys.modules) - known)"
    )
    command = [sys.executable, "-c", program, project.workspace]
    imported = subprocess.check_output(command, env=project.environ, text=True).split()
    assert "pinfold.policy.compile.build" in imported
    heavy = {"asyncio", "dataclasses", "difflib", "shutil", "subprocess", "tomlkit", "pinfold.srt"}
    assert heavy.isdisjoint(imported)


def test_each_denial_names_its_cause(project):
    project.user('filesystem.deny_write = ["~/repo/users/x"]\ncommands.deny = ["users"]')
    project.managed.write_text('filesystem.deny_write = ["./managed"]\ncommands.deny = ["managed"]')
    project.environ["PATH"] += f":{project.mkdir('~/tools')}"
    settings = project.load('filesystem.deny_write = ["./repos"]\ncommands.deny = ["repos"]')
    causes = {
        ("write", "repos"): "rule",
        ("write", "sub/.git/hooks/pre-commit"): "rule",
        ("exec", "repos"): "rule",
        ("write", "users/x"): "veto",
        ("write", "managed"): "veto",
        ("exec", "users"): "veto",
        ("exec", "managed"): "veto",
        ("write", "../other"): "unlisted",
        ("write", "../tools/x"): "built-in",
        ("write", "sandbox.toml"): "built-in",
    }
    for (kind, target), cause in causes.items():
        verdict = verdict_on(settings, kind, [target], settings.workspace)[1]
        assert (target, verdict.action, verdict.cause) == (target, "deny", cause)
    assert settings.guard.files.refusal_beneath(bytes(project.path("users"))).cause == "veto"


def test_public_ranges_need_trust_and_yield_to_the_managed_policy(project):
    def is_open(address):
        return project.load().hosts.address_refusal("ok.test", address, 443) is None

    project.trust('network.allow = ["ok.test"]')
    assert not is_open("198.18.0.9")
    ranges = '["198.18.0.0/15", "100.64.0.0/10", "FD12:0::/32"]'
    assert "adds network.public_ranges" in project.refusal(
        f'network = {{ allow = ["ok.test"], public_ranges = {ranges} }}'
    )
    project.trust()
    assert project.load().hosts.public_ranges == ("198.18.0.0/15", "100.64.0.0/10", "fd12::/32")
    addresses = ["198.18.0.9", "198.19.0.9", "fd12::1", "10.0.0.1", "100.100.100.200"]
    assert list(filter(is_open, addresses)) == addresses[:3]
    project.managed.write_text('network.deny = ["198.19.0.0/16:*"]')
    assert list(filter(is_open, addresses[:2])) == addresses[:1]
    project.managed.write_text('managed.forbid = ["public-ranges"]')
    assert "forbids that" in project.refusal()


def test_only_the_ranges_of_a_vpn_can_be_public(project):
    special = [
        "127.0.0.0/8",
        "169.254.0.0/16",
        "fe80::/10",
        "fec0::/10",
        "fd00:ec2::/32",
        "::ffff:10.0.0.0/104",
    ]
    for text in (*special, "0.0.0.0/0", "10.0.0.0/7", "192.0.2.0/24", "10.0.0.1/8", "vpn.test"):
        assert f"network.public_ranges: `{text}`" in project.refusal(f'network.public_ranges = ["{text}"]')
