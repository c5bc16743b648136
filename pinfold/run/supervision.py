"""One sandbox from start to end: a wall, its limits and its services. `run` and the API both use it."""

import contextlib
import select
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from fsguard.events import Event
from fsguard.rules.policy import UNEXAMINED
from fsguard.wall import (
    Asked,
    Command,
    Committing,
    Decided,
    Exited,
    NotStarted,
    Proposed,
    Searching,
    SessionKind,
    Started,
    Stopped,
)
from pinfold.accounts.remotes_ledger import RemotesWatch
from pinfold.log.record import Answer
from pinfold.policy.options import Reload
from pinfold.policy.settings import Settings
from pinfold.proxy.messages import Role
from pinfold.requests.door import Door
from pinfold.run.outlet import Outlet
from pinfold.run.records import from_event
from pinfold.run.services import Frontend, Services
from pinfold.run.start import Enclosure

if TYPE_CHECKING:
    from fsguard.linux.wall import LinuxWall
    from pinfold.run.expose import ExposedPorts
    from pinfold.run.holding import Holder
    from pinfold.run.request_context import RequestContext

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
_NOT_PROXIED = "localhost,127.0.0.1,::1,.localhost"


def proxy_variables(url: str, not_proxied: str = _NOT_PROXIED) -> dict[str, str]:
    lower = {**dict.fromkeys(_PROXY_VARIABLES, url), "no_proxy": not_proxied}
    return lower | {name.upper(): value for name, value in lower.items()}


def _fixed_at_launch(settings: Settings) -> tuple[object, ...]:
    return settings.environment, settings.limits, settings.collectors


class Supervision:
    """Serves one sandbox: starts its commands, logs what the gate reports, and asks its questions.

    It takes the enclosure over, and `settings` are those of the launch.
    """

    def __init__(
        self, enclosure: Enclosure, settings: Settings, frontend: Frontend, environ: Mapping[str, str]
    ) -> None:
        self.settings = settings
        self.wall, self._limiter, self.home = enclosure.wall, enclosure.limiter, enclosure.home
        self._environ = environ
        self._holder: Holder | None = None
        self._ports: ExposedPorts | None = None
        self._making_ports = threading.Lock()
        # These tell the user at once: of what has gone wrong, and of what only a person would want to know.
        self.warn: Callable[[str], None] = lambda text: self.services.report_problem(text)
        self.hint: Callable[[str], None] = lambda text: None
        with contextlib.ExitStack() as undo:
            undo.callback(enclosure.close)
            self._remotes = RemotesWatch(settings.workspace, environ)
            undo.callback(self._remotes.close)
            self._home_variables = self.home.move_in(self.wall, environ)
            self._outlet = Outlet(settings, environ, home=self.home)
            self._outlet.publish(self.wall.publish)
            self._door = Door(self.wall)
            undo.callback(self._door.close)
            if "claude-code" in settings.presets:
                self._door.offer_editor(self.wall, environ)
            mirror, self._denials_path = self.wall.publish("denials.jsonl")
            self.services = Services(settings, frontend, self._outlet, environ, self.reload, mirror)
            undo.pop_all()
        try:
            if self.wall.name == "seatbelt":
                from pinfold.run.macos_holding import MacHolder

                self._holder = MacHolder(self.services, self.wall, environ)
            if self._limiter:
                record, fail = self.services.record, self.services.fail
                self._limiter.watch(self.wall.pids, record, fail, self.wall.threads_per_command)
        except BaseException:
            self.close()
            raise

    def environment(self) -> dict[str, str]:
        port = self.wall.listeners.proxy[0].getsockname()[1]
        login = f"pinfold:{self.wall.proxy_token}@" if self.wall.proxy_token else ""
        given = self._outlet.for_clients(
            {**self.wall.environment, **self.settings.environment, **self._home_variables}
        )
        return {
            **given,
            **self._door.variables(given),
            **proxy_variables(f"http://{login}127.0.0.1:{port}", self._not_proxied()),
            "PINFOLD_RUN": self.services.log.run,
            "PINFOLD_DENIALS": self._denials_path,
        }

    def _not_proxied(self) -> str:
        """Seatbelt redirects nothing, so there a gateway or registry on localhost must be proxied."""
        if self.wall.name != "seatbelt" or not self._outlet.serves_localhost():
            return _NOT_PROXIED
        own = (it for it in map(str, self.settings.expose) if it.isdigit())
        return ",".join(f"{host}:{port}" for port in own for host in ("localhost", "127.0.0.1"))

    def spawn(
        self,
        number: int,
        arguments: Sequence[str],
        folder: str,
        streams: Sequence[int],
        session: SessionKind,
        task: str = "",
        variables: Mapping[str, str] | None = None,
    ) -> None:
        environment = {**self.environment(), **(variables or {})}
        rlimits = self._limiter.rlimits if self._limiter else ()
        self.wall.spawn(
            Command(number, tuple(arguments), environment, folder, task, session, rlimits), streams
        )

    def wait(self, also: int) -> Started | NotStarted | Stopped | Exited | None:
        """Serve the sandbox until a command changes state, or, giving None, until `also` is readable."""
        while True:
            watched = [self.wall.fileno(), self.services.failed, self._door.fileno(), also]
            readable = select.select(watched, [], [], self.wall.look_seconds)[0]
            # The gate's reports go first, since they name the process. But a request may be for the log.
            if self.wall.fileno() not in readable or self._door.fileno() in readable:
                self._record_unreported()
            self._raise_failure()
            if self._door.fileno() in readable:
                self._door.admit(self._context())
            if self.wall.fileno() in readable:
                report = self.wall.receive()
                if isinstance(report, Decided):
                    for event in report.events:
                        self._record_event(event)
                elif isinstance(report, Asked) and report.event.verdict == UNEXAMINED:
                    self.home.examine(report.event.target, self.wall)
                    self.wall.answer(report.number, True)
                elif isinstance(report, Asked) and report.event.kind == "listen":
                    self.ports().opened(from_event(report.event))
                    self.wall.answer(report.number, True)
                elif isinstance(report, Asked):
                    self._ask(report)
                elif isinstance(report, Proposed | Committing):
                    self._hold(report)
                elif isinstance(report, Searching):
                    with self.home.undisturbed():
                        cast("LinuxWall", self.wall).reply(report.number, self.services.links.for_gate())
                elif isinstance(report, Started):
                    self.home.watch(self.wall)
                    return report
                else:
                    self._record_unreported()
                    if self._limiter and isinstance(report, Exited):
                        self._limiter.note_exit(report.status)
                    self._raise_failure()
                    return report
            if also in readable:
                return None

    def paste(self, command: Sequence[str]) -> bytes:
        """For when the user presses the paste key. Gives what to type in its place, if anything."""
        from pinfold.requests import desktop

        self.services.note_paste()
        return desktop.paste_path(self._context(), self.wall.publish) if desktop.takes_paths(command) else b""

    def _context(self) -> "RequestContext":
        from pinfold.run.request_context import RequestContext

        repository = self._remotes.repository
        return RequestContext(
            self.services, self._outlet, repository, self._environ, self._publish, self.wall, self._holder
        )

    def ports(self) -> "ExposedPorts":
        from pinfold.run.expose import ExposedPorts

        with self._making_ports:
            self._ports = self._ports or ExposedPorts(self.services, self.wall.pids[0], self.warn, self.hint)
        return self._ports

    def _publish(self, port: int) -> None:
        if not self.wall.shares_loopback:
            self.ports().grant(port)

    def reload(self) -> Reload:
        """Take up the policy's files as they are now, and say how far that worked."""
        settings, before = self.services.settings_with(), self.settings
        if (settings.workspace, settings.guard.files.mode) != (before.workspace, before.guard.files.mode):
            return "other workspace"
        if not self.services.take_up(settings):
            return "other proxy"
        if self._ports:
            self._ports.review()
        uptake = self.home.update(settings, self.wall)
        is_fixed = _fixed_at_launch(settings) != _fixed_at_launch(before)
        is_fixed |= self.wall.name == "seatbelt" and settings.expose != before.expose
        return "part" if is_fixed else uptake

    def close(self) -> None:
        """End the tree. The log is complete after this."""
        self.services.stop_answering()
        for event in self.wall.close():
            self._record_event(event)
        self._door.close()
        if self._ports:
            self._ports.close()
        self._remotes.close()
        if self._holder:
            self._holder.close()
        self.services.problems += self.home.close()
        if self._limiter:
            self._limiter.close()
            self.services.problems += self._limiter.remarks
        self.services.close()

    def start_proxy(self) -> None:
        """Call this once. A command may have started by then, as connections wait in the listeners."""
        listeners, gate = self.wall.listeners, self.wall.network
        groups: dict[Role, Sequence[socket.socket]] = {
            "proxy": listeners.proxy,
            "direct": listeners.direct,
            "dns_udp": listeners.dns_udp,
            "dns_tcp": listeners.dns_tcp,
        }
        sockets = [(role, listener.fileno()) for role, group in groups.items() for listener in group]
        self.services.start_proxy(
            [*sockets, ("gate", gate.fileno())] if gate else sockets,
            token=self.wall.proxy_token,
            only_announced=self.wall.shares_loopback and gate is not None,
        )
        if self._ports:
            for listener in list(self._ports.published.values()):
                self.services.hand_over(listener)

    def _raise_failure(self) -> None:
        if self.services.failure:
            raise self.services.failure

    def _record_unreported(self) -> None:
        for event in self.wall.unreported():
            self._record_event(event)

    def _record_event(self, event: Event) -> None:
        if event.further:
            self.services.log.write_each(from_event(event), (event.target, *event.further))
        else:
            self.services.record(from_event(event))

    def _hold(self, message: Proposed | Committing) -> None:
        from pinfold.run.holding import Holder

        self._holder = self._holder or Holder(self.services, self.wall, self._environ)
        self._holder.serve(message)

    def _ask(self, question: Asked) -> None:
        record = from_event(question.event)

        def done(answer: Answer) -> None:
            # The proxy knows before the tree does, so no connection slips in after the read.
            if answer.allowed and record.kind == "read" and not self.services.note_secret_read(record.target):
                answer = Answer("error", answer.waited)
            self.services.record(record.answered(answer))
            self.wall.answer(question.number, answer.allowed)

        self.services.ask(record, done)
