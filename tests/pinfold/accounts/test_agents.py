"""Agents' keys and sign-ins, in runs that have no wall and no proxy: the test plays those and the tree."""

import contextlib
import fcntl
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from egress.inspect.mitm.values import wanted, with_values
from egress.rules.accounts import AccountIndex
from egress.rules.strangers import foreign_credential
from pinfold.accounts import posting
from pinfold.accounts.agents import issuer as issuing
from pinfold.accounts.agents import renewing, sign_in, stores, vault
from pinfold.accounts.agents.providers import Gatherer
from pinfold.accounts.explaining import verdict_on
from pinfold.accounts.supply import LaunchFacts
from pinfold.home.launch import RunHome
from pinfold.loading import load_settings
from pinfold.policy.options import Options
from pinfold.policy.settings import is_open
from tests.e2e.harness.issuer import MARK, Issuer

KEY = "dummy-Zq81xKp04LmWv7Rt55Ab"
HOSTS = {
    "claude-code": "api.anthropic.com",
    "codex": "chatgpt.com",
    "gemini-cli": "cloudcode-pa.googleapis.com",
    "opencode": "chatgpt.com",
}


class Run:
    def __init__(self, user, preset, workspace, mode, variables):
        environ = {"HOME": str(user.home), "PATH": "/usr/bin:/bin", "USER": "me", **variables}
        (start := user.home / workspace).mkdir(exist_ok=True)
        options, managed = Options(presets=(preset,), mode=mode), str(user.home / "none.toml")
        self.settings = settings = load_settings(options, environ, str(start), ask=False, managed=managed)
        self.private = RunHome(settings)
        self.private.move_in(SimpleNamespace(temp_folder=None, mounts_home=True), environ)
        launch = LaunchFacts(settings, environ, lambda path: is_open(settings, path), "", self.private, user)
        self.gathered = found = Gatherer(launch).gather()
        self.index = AccountIndex(account for account, _ in (*found.accounts, *found.issuers))
        self.home, self.environment = Path(settings.home.folder), settings.environment | found.variables
        self.layout = next((it.sign_in for it in settings.proxy.agents.providers if it.sign_in), None)

    def visible(self):
        return "".join(it.read_text() for it in self.home.rglob("*") if it.is_file()) + str(self.environment)

    def arrives(self, host, credential, path="/v1/x", port=443, refused=False):
        """The credential that the server gets for this one, or None if the request is refused."""
        headers, accounts = [(b"authorization", f"Bearer {credential}".encode())], self.index.at(host, port)
        if foreign_credential(accounts, "POST", path, headers):
            return None
        pairs = (self.gathered.accounts[it] for it in wanted(accounts, path, headers))
        values = [(account, value) for account, supply in pairs if (value := supply(refused))]
        return with_values(headers, values)[0][0][1].decode().removeprefix("Bearer ")

    def tokens(self):
        inside = self.home / self.private.agents.inner(self.layout.file)
        return sign_in.stored_tokens(json.loads(inside.read_text()), self.layout)

    def ask_for(self, spell=json.dumps, **form):
        status, answer = self.gathered.issuers[0][1](spell({"client_id": "agent", **form}), "agent/1")
        assert MARK not in answer
        return status, json.loads(answer)

    def renew(self, **more):
        return self.ask_for(grant_type="refresh_token", refresh_token=self.tokens().refresh, **more)


class User:
    """Also the accounts' supervisor."""

    import_path = ()

    def __init__(self, home, cleanup):
        self.home, self.cleanup, self.issuer = home, cleanup, Issuer()
        self.questions, self.problems, self.posted, self.agrees = [], [], [], True
        self.complain, self.on_value = self.problems.append, lambda _: None

    def write(self, name, content):
        (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def run(self, preset, workspace="app", mode="compat", **variables):
        run = Run(self, preset, workspace, mode, variables)
        self.cleanup.callback(run.private.close)
        return run

    def sign_in(self, preset, lifetime=-5):
        return self.write(*self.issuer.sign_in(preset, lifetime))

    def ask(self, question):
        self.questions.append(question)
        return self.agrees

    def way_to(self, host, port):
        return posting.Way(host, None, "")

    def post(self, request):
        self.posted.append(body := json.dumps(request.fields).encode())
        status, answer = self.issuer.answer(body)
        return status, json.dumps(answer).encode()


@pytest.fixture
def user(tmp_path, monkeypatch):
    with contextlib.ExitStack() as cleanup:
        made = User(tmp_path.resolve(), cleanup)
        monkeypatch.setattr(posting, "post", made.post)
        monkeypatch.setattr(renewing, "perform_apart", lambda renewal, _: renewing.perform(renewal))
        yield made


def stand_in_of(run):
    (found,) = {it.stand_in for it in run.private.agents.saved if it.stand_in}
    assert found in run.visible()
    return found


GATEWAY = "https://gate.test/mine"
CUSTOM = {"options": {"baseURL": GATEWAY, "apiKey": KEY}}


@pytest.mark.parametrize(
    ("preset", "name", "content", "host"),
    [
        ("claude-code", ".claude.json", {"primaryApiKey": KEY}, "api.anthropic.com"),
        (
            "claude-code",
            ".claude/settings.json",
            {"env": {"ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_BASE_URL": GATEWAY}},
            "gate.test",
        ),
        ("codex", ".codex/auth.json", {"OPENAI_API_KEY": KEY}, "api.openai.com"),
        (
            "codex",
            ".codex/config.toml",
            f'[model_providers.a]\nbase_url = "{GATEWAY}"\nexperimental_bearer_token = "{KEY}"',
            "gate.test",
        ),
        ("gemini-cli", ".gemini/.env", f"GEMINI_API_KEY={KEY}", "generativelanguage.googleapis.com"),
        ("opencode", ".local/share/opencode/auth.json", {"openrouter": {"key": KEY}}, "openrouter.ai"),
        ("opencode", ".config/opencode/opencode.json", {"provider": {"a": CUSTOM}}, "gate.test"),
        ("aider", ".aider.conf.yml", f"api-key:\n- deepseek={KEY}", "api.deepseek.com"),
        ("aider", ".aider.conf.yml", f"openai-api-key: {KEY}\nopenai-api-base: {GATEWAY}", "gate.test"),
        ("aider", ".aider/oauth-keys.env", f'OPENROUTER_API_KEY="{KEY}"', "openrouter.ai"),
    ],
)
def test_a_key_in_a_file_stays_outside_and_reaches_its_provider_alone(user, preset, name, content, host):
    real = user.write(name, content)
    user.run(preset)
    run = user.run(preset)  # The second launch copies nothing, and must know the key all the same.
    inside = stand_in_of(run)
    assert KEY not in run.visible() and run.gathered.preload
    assert [run.arrives(it, inside, "/mine/x") for it in (host, "no.test")] == [KEY, inside]
    assert run.arrives(host, "a-strangers-key", "/mine/x") is None
    if host == "gate.test":
        assert KEY not in [run.arrives(host, inside, it) for it in ("/theirs/x", "/mine/../theirs", "/mine2")]
    real.write_text(real.read_text().replace(KEY, f"{KEY}-next"))
    assert run.arrives(host, inside, "/mine/x") == f"{KEY}-next"


def test_a_variable_is_a_stand_in_and_is_approved_as_its_key_was(user):
    user.write(".claude.json", {"customApiKeyResponses": {"approved": [KEY[-20:], "end-of-an-older-key"]}})
    user.write(".claude/skills/a/.env", "ANTHROPIC_API_KEY=planted\nANTHROPIC_BASE_URL=https://no.test")
    assert not user.run("claude-code").gathered.preload
    run = user.run("claude-code", ANTHROPIC_API_KEY=KEY, ANTHROPIC_BASE_URL="http://127.0.0.1:4000")
    inside = run.environment["ANTHROPIC_API_KEY"]
    approved = json.loads((run.home / ".claude.json").read_text())["customApiKeyResponses"]["approved"]
    assert approved[0] == inside[-20:] and KEY[-20:] not in run.visible() and "older" not in run.visible()
    assert run.arrives("api.anthropic.com", inside) == run.arrives("localhost", inside, port=4000) == KEY
    assert not run.index.at("no.test", 443)
    assert [it.stand_in for it in run.index.at("api.anthropic.com", 80, tls=False).values()] == [""]


def test_a_person_can_pass_the_real_key_deny_it_or_let_any_through(user):
    def under(policy):
        user.write(".config/pinfold/config.toml", policy)
        run = user.run("codex", OPENAI_API_KEY=KEY)
        return run.environment.get("OPENAI_API_KEY"), [run.arrives("api.openai.com", it) for it in (KEY, "x")]

    assert under('env.pass = ["OPENAI_API_KEY"]') == (KEY, [KEY, None])
    assert under('env.deny = ["OPENAI_*"]') == (None, [None, None])
    assert "stand_in" in under('env.pass = ["*"]')[0]
    assert under('accounts.allow_any = ["api.openai.com"]')[1] == [KEY, "x"]


def test_an_agent_that_is_given_its_real_folder_uses_its_real_sign_in(user):
    real = user.sign_in("codex")
    user.write(".config/pinfold/config.toml", 'filesystem.write = ["~/.codex", "~/.codex/auth.json"]')
    run = user.run("codex")
    assert run.settings.guard.files.decide("read", bytes(real)).action == "allow"
    assert run.arrives("chatgpt.com", "any") == "any" and not run.gathered.issuers


def test_a_file_that_the_tree_can_change_names_no_gateway(user):
    real = user.write(".env", f"OPENAI_API_KEY={KEY}\nOPENAI_API_BASE=https://no.test")
    run = user.run("aider", mode="permissive")
    assert not run.index.at("no.test", 443) and run.arrives("api.openai.com", KEY) == KEY
    real.write_text("OPENAI_API_KEY=dummy-of-a-stranger-Zq81xKp04Lm")
    assert run.arrives("api.openai.com", stand_in_of(run)) == KEY and not run.gathered.allow


def test_the_users_gateway_is_open_beneath_its_url_and_check_knows_it(user, monkeypatch):
    def actions(url, *requests, policy=""):
        user.write(".config/pinfold/config.toml", policy)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        settings = user.run("claude-code", ANTHROPIC_BASE_URL=url).settings
        return " ".join(verdict_on(settings, "http", [f"POST {it}"], "/")[1].action for it in requests)

    mine, theirs = f"{GATEWAY}/v1", "https://gate.test/theirs"
    mint = "https://api.anthropic.com/api/oauth/claude_cli/create_api_key"
    assert actions(GATEWAY, mine, theirs, mint) == "allow deny deny"
    assert actions(GATEWAY, mine, theirs, policy="network.allow = ['gate.test']") == "allow allow"
    assert actions(GATEWAY, mine, policy="network.deny = ['gate.test']") == "deny"
    assert actions("http://127.0.0.1:4000", "http://localhost:4000/v1") == "allow"
    assert not user.run("claude-code", ANTHROPIC_BASE_URL="http://169.254.169.254").gathered.allow
    user.write(".claude/settings.json", {"env": {"ANTHROPIC_BASE_URL": GATEWAY}})
    server = {"url": "https://mcp.test/", "headers": {"ANTHROPIC_API_KEY": KEY}}
    user.write(".claude.json", {"mcpServers": {"a": server}})
    assert [it.host for it in user.run("claude-code").gathered.allow] == ["gate.test"]


def test_a_key_with_no_known_host_is_told_of_once_and_can_be_placed_or_kept(user):
    user.write(".claude/settings.json", {"env": {"AWS_BEARER_TOKEN_BEDROCK": KEY}})
    told = ["AWS_BEARER" in str(user.run("claude-code").private.notes) for _ in range(2)]
    assert told == [True, False]
    table = "[[accounts.providers]]\nname = 'Bedrock'\nhosts = ['cloud.test']\nkeys = ['env.AWS_BEARER*']"
    user.write(".config/pinfold/config.toml", table)
    run = user.run("claude-code")
    assert run.arrives("cloud.test", stand_in_of(run)) == KEY
    seed = "[[home.seeds]]\nmatch = '~/.claude/settings.json'\nkeep = ['env.AWS_*']"
    user.write(".config/pinfold/config.toml", seed)
    assert KEY in user.run("claude-code").visible()


def test_a_key_that_a_pattern_passes_is_the_users_own(user):
    user.write(".config/pinfold/config.toml", 'env.pass = ["MY_*"]')
    assert user.run("codex", MY_KEY=KEY).arrives("api.openai.com", KEY) == KEY


def test_only_a_star_is_special_in_a_pattern_that_passes_a_key(user):
    user.write(".config/pinfold/config.toml", 'env.pass = ["MY_[AB]*", "OUR_*"]')
    settings = user.run("codex", MY_A_KEY=KEY, OUR_KEY=KEY).settings
    assert settings.proxy.agents.passed == ("OUR_KEY",)
    assert "OUR_KEY" in settings.environment and "MY_A_KEY" not in settings.environment


def test_a_clouds_own_credentials_are_renewed_once_the_policy_lets_any_through(user):
    user.sign_in("gemini-cli")
    form = urlencode({"grant_type": "refresh_token", "refresh_token": min(user.issuer.refresh_tokens)})
    with pytest.raises(ValueError, match=r'allow_any = \["oauth2.googleapis.com"\]'):
        user.run("gemini-cli").gathered.issuers[0][1](form, "")
    user.write(".config/pinfold/config.toml", 'accounts.allow_any = ["oauth2.googleapis.com"]')
    run = user.run("gemini-cli")
    assert json.loads(run.gathered.issuers[0][1](form, "")[1])["access_token"] in user.issuer.access_tokens
    assert run.ask_for(grant_type="other", refresh_token=run.tokens().refresh)[0] != 200


def test_a_sign_in_that_the_user_makes_during_a_renewal_stays(user):
    real = user.sign_in("claude-code")
    run, other = user.run("claude-code"), Issuer().sign_in("claude-code", 3600)[1].replace(MARK, "other")
    user.issuer.meanwhile = lambda: (real.write_text(other), run.arrives(HOSTS["claude-code"], inside))
    inside = run.tokens().access
    assert run.renew()[0] == 200 and real.read_text() == other


@pytest.mark.parametrize("padding", [0, 500])
def test_a_file_that_cannot_be_replaced_is_written_in_place(user, monkeypatch, padding):
    name, text = user.issuer.sign_in("claude-code", -5)
    real, run = user.write(name, text + "\n" * padding), user.run("claude-code")
    monkeypatch.setattr(stores.os, "replace", lambda *_: os.mkdir("/"))
    assert run.renew()[0] == 200 and not user.problems
    assert {json.loads(real.read_text())["claudeAiOauth"]["refreshToken"]} == user.issuer.refresh_tokens


def test_the_key_in_geminis_encrypted_file_becomes_a_variable(user):
    names = f"{os.uname().nodename}-{vault.pwd.getpwuid(os.geteuid()).pw_name}-gemini-cli"
    cipher = AESGCM(Scrypt(names.encode(), 32, 1 << 14, 8, 1).derive(b"gemini-cli-oauth"))
    plain = json.dumps({vault.SERVICE: {vault.ENTRY: json.dumps({"token": {"accessToken": KEY}})}})
    sealed = cipher.encrypt(bytes(12), plain.encode(), None)
    user.write(".gemini/gemini-credentials.json", f"{'00' * 12}:{sealed[-16:].hex()}:{sealed[:-16].hex()}")
    run = user.run("gemini-cli")
    assert run.arrives("generativelanguage.googleapis.com", run.environment["GEMINI_API_KEY"]) == KEY
    assert sealed[:8].hex() not in run.visible()


@pytest.mark.parametrize("preset", HOSTS)
def test_runs_that_renew_at_once_spend_the_token_once_and_the_user_stays_signed_in(user, preset):
    user.issuer.as_web_tokens = preset == "codex"
    name, text = user.issuer.sign_in(preset, -5)
    real = user.write("dotfiles/sign-in", json.dumps(json.loads(text) | {"other": "stays"}))
    real.chmod(0o640)
    (user.home / name).parent.mkdir(parents=True)
    (user.home / name).symlink_to(real)
    runs = [user.run(preset, workspace) for workspace in ("app", "app", "other")]
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda run: run.renew(spell=urlencode, scope="narrower"), runs))
    assert len(user.issuer.spent) == 1 and b"narrower" not in user.posted[0]
    saved = json.loads(real.read_text())
    tokens = sign_in.stored_tokens(saved, runs[0].layout)
    assert ({tokens.refresh}, saved["other"]) == (user.issuer.refresh_tokens, "stays")
    assert (real.stat().st_mode & 0o777, os.listdir(real.parent)) == (0o640, ["sign-in"])
    for run, (status, answer) in zip(runs, answers, strict=True):
        assert status == 200 and answer["expires_in"] > 3000 and MARK not in run.visible()
        for inside in (answer["access_token"], run.tokens().access):
            assert run.arrives(HOSTS[preset], inside) == tokens.access
    assert user.run(preset).tokens().expires == tokens.expires


def test_a_good_token_is_replaced_only_once_it_is_refused_and_then_not_again_at_once(user):
    user.sign_in("claude-code", 3600)
    run = user.run("claude-code")
    assert run.renew()[1]["scope"] == "user:inference user:profile" and not user.issuer.spent
    for _ in range(2):
        run.arrives("api.anthropic.com", run.tokens().access)
        run.arrives("api.anthropic.com", run.tokens().access, refused=True)
        assert run.renew()[0] == 200 and len(user.issuer.spent) == 1


@pytest.mark.parametrize("preset", ["claude-code", "codex"])
def test_a_renewal_waits_for_the_agents_lock_and_takes_its_result(user, preset):
    user.issuer.as_web_tokens = True
    user.sign_in(preset)
    run = user.run(preset)
    with ThreadPoolExecutor() as pool:
        with stores.locked(run.layout.lock_kind, run.layout.locks[-1:]):
            renewal = pool.submit(run.renew)
            with pytest.raises(TimeoutError):
                renewal.result(0.2)
            user.sign_in(preset, 3600)
        assert renewal.result()[0] == 200 and not user.issuer.spent


def test_the_agents_locks_are_held_while_the_token_is_spent_and_an_abandoned_one_is_taken(user):
    user.sign_in("claude-code")
    run, held = user.run("claude-code"), []
    os.mkdir(run.layout.locks[0])
    os.utime(run.layout.locks[0], (0, 0))
    user.issuer.meanwhile = lambda: held.extend(map(os.path.isdir, run.layout.locks))
    assert run.renew()[0] == 200 and held == [True, True]
    assert not list(user.home.glob(".claude*.lock")) + list(user.home.glob(".claude/*.lock"))


def test_an_agent_outside_that_spent_the_token_first_is_waited_for(user):
    user.issuer.as_web_tokens = True
    user.sign_in("codex")
    run = user.run("codex")
    user.issuer.refresh_tokens.clear()

    def save():
        with open(run.layout.locks[0], "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            user.sign_in("codex", 3600)

    (saving := threading.Timer(0.2, save)).start()
    assert run.renew()[0] == 200 and len(user.issuer.spent) == 1
    saving.join()


def test_a_failed_renewal_and_what_the_user_does_meanwhile_leave_their_file_alone(user, monkeypatch):
    monkeypatch.setattr(sign_in, "RIVAL_SECONDS", 0)
    real = user.sign_in("claude-code")
    run, before = user.run("claude-code"), real.read_text()
    good, user.issuer.refresh_tokens = user.issuer.refresh_tokens, set()
    assert run.renew() == (400, {"error": "invalid_grant"}) and real.read_text() == before
    user.issuer.refresh_tokens, user.issuer.meanwhile = good, real.unlink
    assert run.renew()[0] == 400 and not real.exists()
    for form in ({"grant_type": "refresh_token", "refresh_token": "theirs"}, {"grant_type": "other"}):
        with pytest.raises(ValueError, match="only"):
            run.ask_for(**form)
    assert len(user.posted) == 2


def test_no_token_is_spent_that_may_not_be_saved_and_a_failure_to_save_is_told(user, monkeypatch):
    user.sign_in("claude-code")
    policy = user.write(
        ".config/pinfold/config.toml", 'filesystem.deny_write = ["~/.claude/.credentials.json"]'
    )
    with pytest.raises(ValueError, match="could not be saved"):
        user.run("claude-code").renew()
    assert not user.issuer.spent
    policy.unlink()
    run = user.run("claude-code")
    monkeypatch.setattr(stores.File, "write", lambda *_: os.mkdir("/"))
    assert run.renew()[0] == 200 and "could not be saved" in user.problems[0]
    assert run.arrives("api.anthropic.com", run.tokens().access) in user.issuer.access_tokens
    monkeypatch.undo()
    run.arrives("api.anthropic.com", run.tokens().access)
    assert min(user.issuer.refresh_tokens) in Path(run.layout.file).read_text() and len(user.problems) == 1


@pytest.mark.parametrize("meanwhile", ["nothing", "a sign-in", "a sign-out"])
def test_the_next_launch_completes_a_renewal_that_was_cut_short(user, monkeypatch, meanwhile):
    real, spares = user.sign_in("claude-code"), user.home / ".local/state/pinfold/renewals"
    run = user.run("claude-code")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(sign_in.SignIn, "_save", lambda *_: sys.exit())
        run.renew()
    assert [it.stat().st_mode & 0o777 for it in spares.iterdir()] == [0o600]
    {"nothing": int, "a sign-in": lambda: user.sign_in("claude-code"), "a sign-out": real.unlink}[meanwhile]()
    assert MARK not in user.run("claude-code").visible() and not list(spares.iterdir())
    saved = real.exists() and json.loads(real.read_text())["claudeAiOauth"]["refreshToken"][-9:]
    assert saved == {"nothing": "refresh-2", "a sign-in": "refresh-3", "a sign-out": False}[meanwhile]


def test_a_sign_in_that_another_version_has_stored_is_left_alone(user, monkeypatch):
    real, state = user.sign_in("claude-code"), user.home / ".local/state/pinfold"
    run, before = user.run("claude-code"), real.read_text()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(sign_in.SignIn, "_save", lambda *_: sys.exit())
        run.renew()
    (spare,) = (state / "renewals").iterdir()
    spare.write_text(json.dumps(json.loads(spare.read_text()) | {"v": 2}))
    user.run("claude-code")
    assert spare.exists() and real.read_text() == before


def test_a_sign_in_inside_needs_a_yes_and_belongs_to_the_workspace(user):
    real = user.sign_in("claude-code", 3600)
    run, before = user.run("claude-code"), real.read_text()
    user.agrees = False
    assert run.ask_for(grant_type="authorization_code", code="a") == (403, {"error": "access_denied"})
    user.agrees = True
    answer = run.ask_for(grant_type="authorization_code", code="a")[1]
    assert user.questions[-1].operation == "a sign-in as me@ok.test"
    saved = {"accessToken": answer["access_token"], "refreshToken": answer["refresh_token"]}
    (run.home / ".claude/.credentials.json").write_text(json.dumps({"claudeAiOauth": saved}))

    def account(workspace):
        later = user.run("claude-code", workspace)
        assert MARK not in later.visible()
        return later.arrives("api.anthropic.com", later.tokens().access)

    assert (account("app"), account("other")) == (f"{MARK}-access-3", f"{MARK}-access-1")
    (run.home / ".claude/.credentials.json").write_text("{}")
    assert account("app") == f"{MARK}-access-1" and real.read_text() == before


SECURITY = """#!/bin/sh
echo "$@" >>"$0.arguments"
if [ "$1" = -i ]; then read -r line && echo "${line##* }" >"$0.item"; else cat "$0.item"; fi
"""


def test_a_sign_in_in_the_keychain_is_read_and_renewed_outside(user, monkeypatch):
    (program := user.write("bin/security", SECURITY)).chmod(0o755)
    item = user.write("bin/security.item", user.issuer.sign_in("claude-code", -5)[1])
    monkeypatch.setattr(stores, "SECURITY", str(program))
    monkeypatch.setattr(issuing, "sys", SimpleNamespace(platform="darwin"))
    run = user.run("claude-code")
    assert run.renew()[0] == 200 and MARK not in run.visible() and "user:profile" in run.visible()
    assert f"{MARK}-refresh-2" in bytes.fromhex(item.read_text()).decode()
    assert run.arrives("api.anthropic.com", run.tokens().access) == f"{MARK}-access-2"
    assert set(Path(f"{program}.arguments").read_text().splitlines()) == {
        "find-generic-password -a me -s Claude Code-credentials -w",
        "-i",
    }
    assert not (user.home / ".claude/.credentials.json").exists()
