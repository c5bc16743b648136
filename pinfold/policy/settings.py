"""All that a run needs to know of its policy, as one value."""

import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

from egress.rules.hosts import HostPolicy, HostRule, Narrowing, Verdict
from egress.rules.pushes import PushPolicy
from egress.rules.requests import RequestPolicy, RequestTable
from fsguard.rules.paths import PRIVATE
from fsguard.rules.policy import Policy
from fsguard.rules.verdict import Action
from pinfold import imports
from pinfold.policy.limits import Limit


class SecretSource(NamedTuple):
    """Where a secret's value comes from, and which hosts get it.

    With neither `file` nor `command`, the value is the caller's `variable`. A deny rule among `hosts` is an
    exception within a wildcard.
    """

    variable: str
    hosts: tuple[HostRule, ...]
    headers: tuple[str, ...]
    file: str
    command: tuple[str, ...]
    source: str
    lifetime: float = 0


class SignInLayout(NamedTuple):
    """Where an agent renews and keeps a sign-in. docs/presets.md explains the fields."""

    url: str
    file: str
    access: str
    refresh: str
    identity: str = ""
    expires: str = ""
    scope: str = ""
    renewed: str = ""
    lock_kind: str = "flock"
    locks: tuple[str, ...] = ()
    write_locks: tuple[str, ...] = ()
    keychain: str = ""
    keychain_folder: str = ""


class Provider(NamedTuple):
    """An entry of `accounts.providers`. `variables` are those of the caller's that get a stand-in."""

    name: str
    hosts: tuple[HostRule, ...]
    variables: tuple[str, ...]
    keys: tuple[str, ...]
    gateways: tuple[str, ...]
    public: tuple[str, ...]
    denials: tuple[RequestTable, ...]
    sign_in: SignInLayout | None
    vault: str


class AgentAccounts(NamedTuple):
    """What the policy says of agents' keys and sign-ins.

    `passed` are the variables with a credential that the tree is given as it is.
    """

    providers: tuple[Provider, ...] = ()
    passed: tuple[str, ...] = ()
    allow_any: tuple[HostRule, ...] = ()


class ProxySettings(NamedTuple):
    """What the proxy needs beside host rules.

    `upstream` is None where the caller's proxy variables decide, and empty for no proxy.
    """

    upstream: str | None = None
    requests: RequestPolicy = RequestPolicy(())
    secrets: tuple[SecretSource, ...] = ()
    agents: AgentAccounts = AgentAccounts()

    @property
    def inspects(self) -> bool:
        return bool(self.requests.tables or self.secrets)


class RegistrySources(NamedTuple):
    """Where the user's registries are named: in these `files` of each tool, and in the caller's `variables`.

    The paths are real, and no run can write them. `install_only` are hosts at which nothing is published.
    `presets` are the sources of the toolchains' presets, which allow the public registries.
    """

    files: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    variables: Mapping[str, str] = MappingProxyType({})
    install_only: tuple[HostRule, ...] = ()
    presets: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"RegistrySources({self.files!r})"


class Approval(NamedTuple):
    """How questions are handled.

    Under "never", every ask is a denial. `timeout` is in seconds.
    """

    policy: Literal["ask", "never"] = "ask"
    timeout: float = 120.0


class AfterSecretRead(NamedTuple):
    """What becomes of an allowed connection once a read was let through `ask_read`.

    Hosts that `exempt` allows keep their verdict. `source` is the file that chose `action`.
    """

    action: Action
    source: str
    exempt: HostPolicy

    def narrow(self, hosts: HostPolicy, secret: str) -> HostPolicy:
        """`secret` is the first such file, or empty while there is none."""
        if not secret or self.action == "allow":
            return hosts
        verdict = Verdict(
            self.action, "after_secret_read", self.source, f"this run has read {secret}", "veto"
        )
        return hosts.replace(narrowing=Narrowing(verdict, self.exempt.rules))


class SettingsCopy(NamedTuple):
    """A file of the user's that the tree gets a copy of, masked as its `format` says.

    `source` is free of symbolic links, unlike the path as it was `spelled`, and `inner` is relative to the
    private home. `secrets` are further keys to mask, and `first` is text that the copy starts with.
    """

    source: str
    inner: str
    format: str
    secrets: tuple[str, ...] = ()
    first: str = ""
    spelled: str = ""


class AgentFiles(NamedTuple):
    """An entry of `home.seeds` or, if `sessions` names their format, of `home.sessions`.

    `source` is the user's file or folder. `inner` is its place in the private home, within the agent's own
    `root` there. The other fields are the entry's, which docs/presets.md explains.
    """

    source: str
    inner: str
    root: str
    sessions: str = ""
    format: str = ""
    names: tuple[str, ...] = ()
    depth: int = -1
    keep: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    projects: str = ""
    set: str = ""
    secrets: tuple[str, ...] = ()

    @property
    def real_root(self) -> str:
        return self.source.removesuffix(self.inner.removeprefix(self.root))


class Instructions(NamedTuple):
    """An entry of `home.instructions`, whose file is at `inner` in the private home."""

    inner: str
    text: str = ""
    variable: str = ""
    optional: bool = False


def project_name(folder: str) -> str:
    """A folder's path as one name, the way Claude Code spells it: a dash for each other UTF-16 unit."""
    return "".join(it if it.isascii() and it.isalnum() else "-" * (1 + (it > "\uffff")) for it in folder)


class HomePlan(NamedTuple):
    """What a launch must do about the tree's `~`.

    `folder` is the workspace's private home, and `real` the user's own. Unless `is_private`, the tree has the
    real one, and `folder` is just one more that it can write. `caches` pairs a name in the package cache with
    the place in `folder` that it moves to. `variables` are the caller's that pass once they are masked.
    `.env` files are masked beneath `dotenv_root`, if there is one, and `masked_in_place` wherever they lie.
    `dotenv_record` is the file that remembers which were untracked.
    """

    real: str
    folder: str
    is_private: bool
    copies: tuple[SettingsCopy, ...] = ()
    caches: tuple[tuple[str, str], ...] = ()
    variables: Mapping[str, str] = MappingProxyType({})
    dotenv_root: str = ""
    dotenv_record: str = ""
    masked_in_place: tuple[SettingsCopy, ...] = ()
    agent_files: tuple[AgentFiles, ...] = ()
    instructions: tuple[Instructions, ...] = ()
    start: str = ""  # The folder that the run is started from.


class Settings(NamedTuple):
    """The compiled policy.

    `guard` is what the wall and the gate enforce, and `environment` is the command's. `cache` is the
    workspace's package cache, which a run must create. `notes` are shown at launch. `forbidden` maps what the
    managed policy forbids to the words of the refusal, and `lapsed` each entry that grants nothing to the
    note that says why.
    """

    workspace: str
    hosts: HostPolicy
    guard: Policy
    environment: dict[str, str]
    expose: tuple[int | str, ...]  # Ports, ranges and "*". See `keys.port_range`.
    approval: Approval
    after_secret_read: AfterSecretRead
    notes: tuple[str, ...]
    cache: str
    presets: tuple[str, ...]
    proxy: ProxySettings
    home: HomePlan
    links_record: str  # The file that remembers where the workspace has symbolic links.
    registries: RegistrySources = RegistrySources()
    withheld: tuple[str, ...] = ()  # The caller's variables that do not pass, and that no rule denies.
    asks_unlisted: bool = False  # Where a person is there. `hosts` are as without one.
    probes: tuple[
        tuple[str, str], ...
    ] = ()  # Hosts that are routine for the commands that a pattern matches.
    notifies: bool = False
    snapshot: bool = False
    snapshot_include: tuple[str, ...] = ()
    limits: tuple[Limit, ...] = ()
    collectors: tuple[str, ...] = ()
    routine: frozenset[str] = frozenset()  # Hosts and paths whose denials the exit summary leaves out.
    accepted_losses: frozenset[str] = frozenset()
    macos_allow: frozenset[str] = frozenset()
    macos_preferences: frozenset[str] = frozenset()
    forbidden: Mapping[str, str] = MappingProxyType({})
    lapsed: Mapping[str, str] = MappingProxyType({})
    is_srt: bool = False  # With srt's settings, git and gh have the caller's variables and nothing more.
    unasked: RequestPolicy = RequestPolicy(())  # What `accounts.allow` lists.
    pushes: PushPolicy | None = None  # None where no layer speaks of pushes.
    remotes: tuple[str, ...] = ()  # Further URLs that count as the repository's remotes.


def is_open(settings: Settings, path: str) -> bool:
    """Whether the tree may change a path. Its private /tmp is not the one that the supervisor sees."""
    spellings = (os.fsencode(spell(path)) for spell in (os.path.abspath, os.path.realpath))
    verdicts = (settings.guard.files.decide("write", each) for each in spellings)
    return any(verdict.action != "deny" and verdict is not PRIVATE for verdict in verdicts)


def import_path(settings: Settings) -> list[str]:
    """Where a helper finds libraries. It loads once the tree has run, so in no folder that is open to it."""
    return [it for it in imports.library_folders() if not is_open(settings, os.path.join(it, "h2"))]
