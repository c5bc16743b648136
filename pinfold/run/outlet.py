"""What a proxy needs beyond its host rules: the upstream proxy, the run's CA, and the accounts."""

import binascii
import functools
import os
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from egress.rules.hosts import LOCALHOST, HostPolicy
from egress.rules.requests import RequestPolicy
from egress.transport.upstream import parse_upstream
from pinfold import places
from pinfold.accounts.gathering import gather
from pinfold.accounts.remotes_ledger import own_repository
from pinfold.accounts.supply import Exchange, Gathered, LaunchFacts, Supply, fixed
from pinfold.errors import PinfoldError
from pinfold.log.record import Record
from pinfold.policy.settings import Settings, import_path, is_open

if TYPE_CHECKING:
    from egress.inspect.setup import Inspection
    from egress.rules.accounts import Account
    from pinfold.accounts.posting import Way
    from pinfold.home.launch import RunHome

# Makes a file that the clients can read. Gives a descriptor to fill it, and the path by which they know it.
Publish = Callable[[str], tuple[int, str]]


class Outlet:
    """What the supervisor prepares for the proxy and its clients. `salt` varies the stand-ins.

    It is the accounts' `AccountServices`. `Services` sets `on_value`, `ask` and the latest `settings`.

    Make it after the wall has forked, so that no process of the wall's holds the CA's key or a secret.
    """

    def __init__(
        self, settings: Settings, environ: Mapping[str, str], salt: str = "", home: "RunHome | None" = None
    ) -> None:
        self._at_launch, self.environ = settings.proxy, environ
        self.import_path = import_path(settings)
        self._paths: dict[str, str] = {}
        try:
            self.upstream = parse_upstream(settings.proxy.upstream, environ)
        except ValueError as error:
            raise PinfoldError(str(error)) from None
        self.settings = settings
        self.on_value: Callable[[str], None] = lambda _: None
        self.ask: Callable[[Record], bool] = lambda _: False
        self.problems: list[str] = []
        self._issuers: dict[int, Exchange] = {}
        self.inspection: Inspection | None = None
        self.gathered: Gathered | None = None
        self.preloads = settings.proxy.inspects
        if settings.presets or self.preloads or any(rule.action != "deny" for rule in settings.hosts.rules):
            self._gather(settings, salt, home)

    def _gather(self, settings: Settings, salt: str, home: "RunHome | None") -> None:
        launch = LaunchFacts(
            settings, self.environ, lambda path: is_open(self.settings, path), salt, home, self
        )
        found = gather(launch)
        self._issuers = dict(enumerate((it for _, it in found.issuers), len(found.accounts)))
        found = found._replace(accounts=(*found.accounts, *((it, fixed("")) for it, _ in found.issuers)))
        self.gathered, self._turns = found, [threading.Lock() for _ in found.accounts]
        self.repository = own_repository(settings.workspace, self.environ)  # As the launch found it.
        self._enlisting = threading.Lock()
        self.preloads |= found.preload
        if found.accounts or found.tables or settings.proxy.inspects:
            from egress.inspect.setup import Inspection
            from pinfold.run import authority

            # The clients of `pinfold proxy` run outside, so the key of their CA is never stored.
            kept = functools.partial(
                authority.kept_trust, places.authority_file(self.environ, settings.workspace)
            )
            with_java = "maven" in settings.registries.files or settings.proxy.inspects or not home
            more = (kept if home else authority.new_trust, found.simple, found.bundles, with_java)
            requests, accounts = self.requests(settings.proxy.requests), [it for it, _ in found.accounts]
            self.inspection = Inspection(requests, accounts, self.environ, settings.environment, *more)

    def hosts(self, hosts: HostPolicy) -> HostPolicy:
        """The policy's host rules, with those that the accounts bring."""
        if not ((found := self.gathered) and (found.allow or found.private)):
            return hosts
        return hosts.replace(rules=(*hosts.rules, *found.allow), private=hosts.private.union(found.private))

    def serves_localhost(self) -> bool:
        """Whether an account, or a rule that one brings, is for a server on this machine."""
        found = self.gathered
        rules = (
            (*found.allow, *(it for account, _ in found.accounts for it in account.hosts)) if found else ()
        )
        return any(it.host in LOCALHOST for it in rules)

    def requests(self, requests: RequestPolicy) -> RequestPolicy:
        """The same for request rules."""
        if not (self.gathered and self.gathered.tables):
            return requests
        return RequestPolicy((*requests.tables, *self.gathered.tables), requests.vetoes)

    def enlist(self, account: "Account", supply: Supply) -> int:
        """Add an account that no host has by itself, and give the number by which it is supplied."""
        assert self.gathered
        with self._enlisting:
            self._turns.append(threading.Lock())
            self.gathered = self.gathered._replace(accounts=(*self.gathered.accounts, (account, supply)))
            return len(self._turns) - 1

    def supply(self, number: int, refused: bool) -> str:
        """The value of one of the inspection's accounts. Raises ValueError."""
        assert self.gathered
        with self._turns[number]:
            value = self.gathered.accounts[number][1](refused)
        if not (value.isascii() and value.isprintable()):
            raise ValueError("its value must be one line of printable ASCII")
        self.on_value(value.rpartition(" ")[2] if self.gathered.accounts[number][0].sets else value)
        return value

    def exchange(self, number: int, body: str, agent: str) -> tuple[int, str]:
        """The answer of one of the inspection's accounts that `issues` tokens. Raises ValueError."""
        with self._turns[number]:
            return self._issuers[number](body, agent)

    def complain(self, problem: str) -> None:
        self.problems.append(problem)

    def way_to(self, host: str, port: int) -> "Way":
        from pinfold.accounts.posting import Way

        assert self.inspection
        proxy = self.upstream.proxy_for(host, port, False) if self.upstream else None
        return Way(self.settings.hosts.fixed_address(host) or host, proxy, self.inspection.roots)

    def close(self) -> None:
        """Waits until a renewal that is under way has been saved, and lets no other begin."""
        for number in list(self._issuers):
            with self._turns[number]:
                del self._issuers[number]

    @property
    def secret_values(self) -> list[str]:
        proxies = filter(None, self.upstream[:2] if self.upstream else ())
        logins = (binascii.a2b_base64(proxy.authorization.removeprefix(b"Basic ")) for proxy in proxies)
        passwords = [os.fsdecode(password) for login in logins if (password := login.partition(b":")[2])]
        return passwords + list(self.gathered.known if self.gathered else ())

    def publish(self, publish: Publish) -> None:
        for name, content in self.inspection.files.items() if self.inspection else ():
            descriptor, self._paths[name] = publish(name)
            with open(descriptor, "wb") as file:
                file.write(content)

    def for_clients(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The environment with the published CA, and with stand-ins in place of secrets."""
        if not (self.inspection and self.gathered):
            return {**environment, **(self.gathered.variables if self.gathered else {})}
        if not self.gathered.known:
            return self.inspection.environment({**environment, **self.gathered.variables}, self._paths)
        from egress.inspect.secrets import Swap, stand_in, take_out

        # A copy of a value under another name gets the stand-in that the value's own variable has.
        found = self.gathered
        inside = {self.environ.get(name, "").strip(): value for name, value in found.variables.items()}
        swaps = [
            Swap(os.fsencode(inside.get(it) or stand_in("", "", it)), os.fsencode(it)) for it in found.known
        ]
        masked = {name: os.fsdecode(take_out(os.fsencode(it), swaps)) for name, it in environment.items()}
        return self.inspection.environment({**masked, **found.variables}, self._paths)

    def read_roots(self) -> str:
        """What the proxy verifies by: the caller's roots, and the run's CA for the way through mitmproxy."""
        if self.inspection:
            return self.inspection.authority.certificate + self.inspection.roots
        from egress.inspect import roots

        return roots.read_certificates(roots.root_files(self.environ))

    def can_serve(self, settings: Settings) -> bool:
        """Whether a proxy that is under way can follow these settings.

        If not, it may take up none of them: a table for a new host allows that host, uninspected.
        """
        requests = settings.proxy.requests
        if settings.proxy._replace(requests=self._at_launch.requests) != self._at_launch:
            return False
        return self.inspection.can_apply(requests) if self.inspection else not requests.tables
