"""What `run`, the API and `pinfold proxy` all have: the log, questions, the control socket and the proxy."""

import contextlib
import functools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from egress.rules.accounts import ForgeRequest
from egress.rules.hosts import HostPolicy
from egress.rules.requests import RequestPolicy
from pinfold.errors import PinfoldError
from pinfold.log.record import Answer, Record
from pinfold.log.writer import RunLog
from pinfold.policy.options import RELOADS, Granted, Reload
from pinfold.policy.settings import Settings
from pinfold.proxy.messages import Role, Rules, Serve
from pinfold.run.approval.broker import Broker, Question, is_probe
from pinfold.run.control import ControlServer, Handlers
from pinfold.run.outlet import Outlet
from pinfold.run.proxy_process import ProxyProcess

if TYPE_CHECKING:
    from pinfold.policy.links import LinkSearch
    from pinfold.run.forges import Forges, OnRuling

_MOST_PROBLEMS = 10


class Export(Protocol):
    """Copies the log to collectors."""

    def close(self) -> list[str]:
        """Called once the log is complete. Gives the problems to tell the user of."""


class Frontend(NamedTuple):
    """What the command line or the API gives the services.

    `load` reads the policy anew, with what is granted for the run. `save(action, kind, rule)` stores a
    lasting answer, and `export` starts to copy the log to collectors. `task` goes on each record.
    """

    load: Callable[[Granted], Settings]
    save: Callable[[str, str, str], object]
    export: Callable[[Sequence[str], RunLog, str, Mapping[str, str]], Export]
    task: str = ""
    on_ask: Callable[[Question], str | None] | None = None
    on_denial: Callable[[Record], None] | None = None


def resolver_settings() -> list[list[str]]:
    with contextlib.suppress(OSError), open("/etc/resolv.conf", errors="replace") as file:
        return [words for words in map(str.split, file) if len(words) > 1]
    return []


def search_domains() -> tuple[str, ...]:
    """What a resolver that was set up from this machine appends to a name that it does not find."""
    domains = [socket.gethostname().partition(".")[2]]
    domains += [
        name for words in resolver_settings() if words[0] in ("search", "domain") for name in words[1:]
    ]
    return tuple(filter(None, (domain.lower().strip(".") for domain in domains)))


def name_servers() -> tuple[str, ...]:
    """With none listed, a resolver asks this machine."""
    return tuple(words[1] for words in resolver_settings() if words[0] == "nameserver") or ("127.0.0.1",)


class Services:
    """One run's log, questions, control socket and proxy.

    Its methods may be called from any thread. `settings` are those of the last reload. `failed` is a
    descriptor that turns readable once `failure` is set. `mirror` gets a copy of each denial.
    """

    def __init__(
        self,
        settings: Settings,
        frontend: Frontend,
        outlet: Outlet,
        environ: Mapping[str, str],
        reload: Callable[[], Reload],
        mirror: int | None = None,
    ) -> None:
        self.settings, self._frontend, self._outlet = settings, frontend, outlet
        self.problems: list[str] = []
        self.last_denial: Record | None = None
        self.last_paste: float | None = None  # When the user pressed the paste key, by `time.monotonic`.
        self.failure: PinfoldError | None = None
        self.failed, self._report_failure = os.pipe()
        self.granted: Granted = ()
        self._environ, self._reload, self._reloading = environ, reload, threading.Lock()
        self._secret_read = ""
        self._was_attended = False
        self._changing_rules = threading.RLock()
        self._proxy: ProxyProcess | None = None
        self._control: ControlServer | None = None
        self._export: Export | None = None
        workspace = settings.workspace
        self.log = RunLog(environ, workspace, task=frontend.task, secrets=outlet.secret_values, mirror=mirror)
        outlet.on_value, outlet.ask = self.log.redact, self._ask_and_wait
        home = environ.get("HOME", "")
        self.broker = Broker(*settings.approval, frontend.save, home=home, on_ask=frontend.on_ask)
        self.broker.is_approving = self._is_approving
        if settings.notifies and (sys.platform == "darwin" or "DBUS_SESSION_BUS_ADDRESS" in environ):
            self.broker.notify = self._notify
        try:
            handlers = Handlers(self._questions, self.broker.answer, lambda: RELOADS[self.grant()])
            self._control = ControlServer(environ, workspace, self.log.run, handlers)
        except OSError as error:
            self.report_problem(f"`approve` and `allow` could not reach this run: {error.strerror}")
        try:
            if settings.collectors:
                self._export = frontend.export(settings.collectors, self.log, workspace, environ)
        except BaseException:
            self.close()
            raise

    @property
    def hosts(self) -> HostPolicy:
        """The host rules as they stand, narrowed if the tree has read a secret."""
        hosts = self._outlet.hosts(self.settings.hosts)
        # Until somebody is there, an unlisted name does not even resolve. Their answers outlast them.
        if self.settings.asks_unlisted and (self._was_attended or self.broker.has_answerer()):
            hosts = hosts.replace(asks_but=self.settings.routine)
        return self.settings.after_secret_read.narrow(hosts, self._secret_read)

    def start_proxy(
        self,
        sockets: Iterable[tuple[Role, int]],
        *,
        token: str | None,
        only_announced: bool = False,
        real_addresses: bool = False,
    ) -> None:
        inspection = self._outlet.inspection
        inspected, accounts = (inspection.hosts, inspection.accounts) if inspection else ((), ())
        options = (token, only_announced, real_addresses, search_domains(), accounts, self._outlet.preloads)
        with self._changing_rules:
            order = Serve(Rules(*self._rules()), inspected, self._outlet.upstream, *options)
            order = order._replace(
                simple=inspection.simple if inspection else (), name_servers=name_servers()
            )
            self._proxy = ProxyProcess(self, self._outlet, order, sockets)

    def take_up(self, settings: Settings) -> bool:
        """Apply new host and request rules. False means that they need a restart, and nothing has changed."""
        with self._changing_rules:
            if not self._outlet.can_serve(settings):
                return False
            self.settings = self._outlet.settings = settings
            if not self._apply():
                raise PinfoldError("the proxy has not confirmed the new rules, so the run is ending")
        return True

    def hand_over(self, listener: socket.socket) -> None:
        """Has the proxy, if it has been started, lead this listener of the host's inside."""
        if self._proxy:
            self._proxy.hand_over(listener)

    def settings_with(self, *granted: tuple[str, str]) -> Settings:
        """The policy as its files are now, with what the user has granted for this run and these too."""
        return self._frontend.load((*self.granted, *granted))

    def grant(self, *granted: tuple[str, str]) -> Reload:
        """Reload the policy, with these from now on. Says how far that worked."""
        with self._reloading:
            self.granted += granted
            return self._reload()

    def replace_hosts(self, hosts: HostPolicy) -> None:
        with self._changing_rules, contextlib.suppress(PinfoldError):  # The proxy's loss is told anyway.
            self.take_up(self.settings._replace(hosts=hosts))

    def note_secret_read(self, path: str) -> bool:
        """Narrow the host rules as the policy says. The read may go on only if this gives True."""
        with self._changing_rules:
            self._secret_read = self._secret_read or path
            return self.settings.after_secret_read.action == "allow" or self._apply()

    def note_paste(self) -> None:
        self.last_paste = time.monotonic()

    def record(self, record: Record) -> None:
        if record.decision == "deny":
            self.last_denial = record
            if self._frontend.on_denial:
                self._frontend.on_denial(record)
        self.log.write(record)

    def ask(self, record: Record, done: Callable[[Answer], None]) -> None:
        if is_probe(record, self.settings.probes):
            done(Answer("routine"))
        else:
            self.broker.ask(record, done)

    def vouch(self, record: Record, request: ForgeRequest, reply: "OnRuling") -> None:
        self._forges.vouch(record, request, reply)

    @functools.cached_property
    def _forges(self) -> "Forges":
        from pinfold.run.forges import Forges

        return Forges(self, self._outlet)

    @functools.cached_property
    def links(self) -> "LinkSearch":
        from pinfold.policy.links import LinkSearch

        return LinkSearch(self.settings)

    def report_problem(self, problem: str) -> None:
        if problem not in self.problems and len(self.problems) < _MOST_PROBLEMS:
            self.problems.append(problem)

    def fail(self, error: PinfoldError) -> None:
        if not self.failure:
            self.failure = error
            os.write(self._report_failure, b"!")

    def stop_answering(self) -> None:
        self.broker.close()
        if control := self._control:
            self._control = None
            control.close()

    def close(self) -> None:
        """The log is complete after this."""
        self.stop_answering()
        if self._proxy:
            self._proxy.close()
        self._outlet.close()
        self.log.close()
        self.problems += self.broker.problems + self._outlet.problems
        if self._export:
            self.problems += self._export.close()

    def _ask_and_wait(self, question: Record) -> bool:
        from queue import SimpleQueue

        answers: SimpleQueue[Answer] = SimpleQueue()
        self.ask(question, answers.put)
        self.record(question.answered(answer := answers.get()))
        return answer.allowed

    def _questions(self) -> list[dict[str, Any]]:
        questions = self.broker.questions()
        if self.settings.asks_unlisted and not self._was_attended:
            with self._changing_rules:
                self._apply()
        return questions

    def _is_approving(self) -> bool:
        from pinfold.run.approval import presence

        return presence.is_attended(self._environ)

    def _notify(self, question: Question, waits: Callable[[], bool]) -> str | None:
        from pinfold.run.approval import notifying

        notice = notifying.notice_of(question, self.settings.workspace)
        return notifying.show(notice, self._environ, self.settings.guard, waits)

    def _rules(self) -> tuple[HostPolicy, RequestPolicy]:
        self._was_attended |= (hosts := self.hosts).asks_but is not None
        return hosts, self._outlet.requests(self.settings.proxy.requests)

    def _apply(self) -> bool:
        return self._proxy is None or self._proxy.apply(*self._rules())
