"""Finds the user's keys and sign-ins for each provider, and binds each to that provider's hosts."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from egress.inspect.secrets import stand_in
from egress.rules.accounts import Account
from egress.rules.hosts import HostRule, parse_rule
from egress.rules.names import join_host_port
from egress.rules.requests import RequestTable
from pinfold.accounts import opening
from pinfold.accounts.supply import Gathered, LaunchFacts, Supply, checked, fixed, guarded
from pinfold.errors import PinfoldError
from pinfold.policy.settings import Provider, Settings

if TYPE_CHECKING:
    from pinfold.accounts.agents.issuer import Issuer
    from pinfold.home.agents.folders import Saved


class Recipient(NamedTuple):
    """Where a credential may go: a provider's own hosts, or the URL of a gateway."""

    hosts: tuple[HostRule, ...]
    paths: tuple[str, ...] = ()
    plain: bool = False

    def account(self, name: str, inside: str = "") -> Account:
        return Account(name, self.hosts, inside, paths=self.paths, plain=self.plain)


def gateways(urls: Iterable[str], source: str) -> Iterator[Recipient]:
    """Strangers may rent other paths at the same host, so only this one gets the credential."""
    for url in urls:
        try:
            parts = urlsplit(url.strip())
            port = parts.port or {"http": 80, "https": 443}[parts.scheme]
            rule = parse_rule(join_host_port(parts.hostname or "", port), "allow", source, builtin=True)
        except (ValueError, KeyError):
            continue  # The agent cannot use it either, and says so.
        if "*" not in rule.host:
            yield Recipient((rule,), (parts.path,) if parts.path.strip("/") else (), parts.scheme == "http")


def rules_for(settings: Settings, environ: Mapping[str, str], in_files: Iterable[str] = ()) -> Gathered:
    """The providers' denials, and the way to each gateway that the caller names, beneath its URL alone."""
    providers, source = settings.proxy.agents.providers, "your gateway's URL"
    passed = settings.environment
    urls = [environ[it] for each in providers for it in each.gateways if environ.get(it) == passed.get(it, 0)]
    allow, tables = [], [table for provider in providers for table in provider.denials]
    for (host,), paths, _ in dict.fromkeys(gateways((*urls, *in_files), source)):
        path, verdict = "".join(paths).rstrip("/"), settings.hosts.decide(host.host, min(host.ports))
        if opening.is_usable(host.host, path or "/") and not opening.is_listed(verdict):
            allow.append(host)
            beside = opening.rule("deny", "*", "/**", source, "beside the gateway", "allow the host for more")
            beneath = opening.rule("allow", "*", f"{path}/**", source, "gateway")
            tables += [RequestTable(host, (beside, beneath), complete=False, fallback=True)] * bool(path)
    return Gathered(allow=tuple(allow), private=tuple(it.host for it in allow), tables=tuple(tables))


def is_listed(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


class Gatherer:
    """Collects the accounts of a run's providers."""

    def __init__(self, launch: LaunchFacts) -> None:
        self._launch, self._plan = launch, launch.settings.proxy.agents
        self._folders = launch.home.agents if launch.home else None
        self._accounts: list[tuple[Account, Supply]] = []
        self._variables: dict[str, str] = {}
        self._known: list[str] = []
        self._issuers: dict[str, Issuer] = {}
        self._has_credential = False
        self._urls_in_files: list[str] = []

    def gather(self) -> Gathered:
        for provider in self._plan.providers:
            self._add(provider)
        self._tell_of_unplaced_keys()
        return rules_for(self._launch.settings, self._launch.environ, self._urls_in_files)._replace(
            accounts=tuple(self._accounts),
            variables=self._variables,
            known=tuple(self._known),
            preload=self._has_credential,
            issuers=tuple((issuer.account, issuer.exchange) for issuer in self._issuers.values()),
        )

    def _add(self, provider: Provider) -> None:
        """Binds one provider's keys and sign-in to its hosts and gateways, and refuses strangers'."""
        launch, saved = self._launch, self._folders.saved if self._folders else []
        # A file that the tree can change must not say where a key goes.
        urls = [
            it.place
            for it in saved
            if not it.stand_in and is_listed(it.key, provider.gateways) and not launch.is_open(it.path)
        ]
        self._urls_in_files += urls
        urls += [launch.settings.environment.get(name, "") for name in provider.gateways]
        places = [*([Recipient(provider.hosts)] if provider.hosts else []), *gateways(urls, provider.name)]
        fenced, known = list(places), [*provider.public, *self._passed()]
        for name, value in self._keys(provider).items():
            self._variables[name] = stand_in(name, launch.salt, value)
            self._known.append(value)
            self._bind(places, provider.name, self._variables[name], fixed(value))
        for key in (it for it in saved if it.stand_in and is_listed(it.key, provider.keys)):
            assert self._folders
            supply: Supply = functools.partial(self._saved_value, key)
            if launch.is_open(key.path):
                own, supply = [], fixed(supply(False))  # Or the tree would put a stranger's key there.
            else:
                own = list(gateways([key.place], provider.name))
                # A known provider's key can stand beside any URL, such as an MCP server's.
                self._urls_in_files += [] if provider.hosts else [key.place]
            fenced += own
            self._bind(places + own, provider.name, key.stand_in, supply)
            if self._folders.access.tree_reads(key.path):
                known.append(self._folders.value_of(key))
        if provider.sign_in and self._folders and not self._add_sign_in(provider, places):
            return  # The policy has handed the agent its real folder.
        for place in dict.fromkeys(fenced):
            self._guard(provider, place, known)

    def _tell_of_unplaced_keys(self) -> None:
        """Once for each, since the agent would only see its provider refuse a stand-in."""
        if not (self._folders and self._launch.home):
            return
        providers, placed = self._plan.providers, {account.stand_in for account, _ in self._accounts}
        renewed = [it.sign_in.refresh for it in providers if it.sign_in]
        for key in self._folders.saved:
            is_unplaced = key.stand_in and key.stand_in not in placed and key.key not in renewed
            is_a_providers = is_unplaced and any(is_listed(key.key, it.keys) for it in providers)
            if is_a_providers and self._folders.is_news(key.stand_in):
                self._launch.home.notes.append(
                    f"{key.key} in {key.path} is a stand-in inside, and no host is known for it. To use it, "
                    'see "Another provider" in docs/accounts.md.'
                )

    def _passed(self) -> list[str]:
        return [self._launch.settings.environment.get(name, "").strip() for name in self._plan.passed]

    def _keys(self, provider: Provider) -> dict[str, str]:
        environ, keys = self._launch.environ, {}
        for name in (it for it in provider.variables if environ[it].strip()):
            try:
                keys[name] = checked(environ[name])
            except ValueError as error:
                raise PinfoldError(f"${name}: {error}.") from None
        if provider.vault and self._folders and not environ.get(name := provider.keys[0]):
            from pinfold.accounts.agents.vault import gemini_key

            if value := gemini_key(environ, self._folders.read):
                keys[name] = value
        return keys

    def _saved_value(self, key: "Saved", _refused: bool) -> str:
        assert self._folders
        return self._folders.value_of(key)

    def _bind(self, places: Iterable[Recipient], name: str, inside: str, supply: Supply) -> None:
        self._accounts += [(place.account(name, inside), supply) for place in dict.fromkeys(places)]
        self._has_credential = True

    def _add_sign_in(self, provider: Provider, places: list[Recipient]) -> bool:
        from pinfold.accounts.agents.issuer import Issuer

        layout, folders = provider.sign_in, self._folders
        assert layout and folders
        if folders.is_real(layout.file):
            return False
        if layout.url not in self._issuers:
            self._issuers[layout.url] = Issuer(layout.url, folders.store, self._launch)
        issuer = self._issuers[layout.url]
        for sign_in in (issuer.add(layout, folders), issuer.own):
            for place in places:
                account = place.account(provider.name, sign_in.stand_in)
                account = account._replace(headers="authorization", sets="authorization")
                self._accounts.append((account, sign_in.supply))
            self._has_credential |= bool(sign_in.tokens().access)
        self._guard(provider, Recipient(issuer.account.hosts), [])
        return True

    def _guard(self, provider: Provider, place: Recipient, known: list[str]) -> None:
        """Refuses strangers' credentials. The `known` ones, which the tree starts with, are the user's."""
        if hosts := guarded(place.hosts, self._plan.allow_any):
            # A gateway may ask for no credential at all, and a sign-in starts without one.
            required = place.hosts == provider.hosts
            account = Account(
                provider.name, hosts, plain=True, exclusive=True, required=required, known=tuple(known)
            )
            self._accounts.append((account, fixed("")))
