"""The wall on macOS: what a run's settings ask of Seatbelt, and what takes the gate."""

import os
import sys
from collections.abc import Iterable, Iterator

from egress.rules.hosts import OTHER_PORTS, RuleIndex, parse_rule
from fsguard.macos.launch import folders
from fsguard.macos.launch.helper import MacHelper, open_gate
from fsguard.macos.seatbelt import profile, services
from fsguard.macos.seatbelt.marks import Marks
from fsguard.macos.seatbelt.profile import Needs, ProfilePlan
from fsguard.macos.system import System
from fsguard.macos.wall import SeatbeltWall
from fsguard.rules.commands import CommandRule
from fsguard.wall import Description, Wall, WallError
from pinfold.escape import printable
from pinfold.interpreter import command_for
from pinfold.phrases import some
from pinfold.policy.keys import port_range
from pinfold.policy.settings import Settings
from pinfold.run import expose, macos_tools
from pinfold.run.shims import ShimmedWall, ShimPlan, plan_shims

SYSTEM = System()

_EXAMPLE_PORT = 49152
_MOST_NAMED = 5


def _host_ports(settings: Settings) -> frozenset[int | None]:
    """Those of localhost that need no proxy: nothing can watch, question or withdraw a direct connection."""
    hosts = settings.hosts
    if "local-ports" in settings.macos_allow:
        hosts = hosts.replace(rules=(*hosts.rules, parse_rule("localhost:*", "allow", "macos.allow")))
    narrowed = settings.after_secret_read.narrow(hosts, "a secret")
    groups = [hosts.rules, *hosts.vetoes, hosts.ceiling or (), settings.after_secret_read.exempt.rules]
    inspected = RuleIndex(
        [table.host for table in settings.proxy.requests.tables]
        + [host for secret in settings.proxy.secrets for host in secret.hosts if host.action == "allow"]
    )

    def is_open(port: int) -> bool:
        return narrowed.decide("localhost", port).action == "allow" and not inspected.find("localhost", port)

    named = {port for index in (*map(RuleIndex, groups), inspected) for port in index.ports("localhost")}
    # Seatbelt does not reliably close one port where all are open.
    if is_open(OTHER_PORTS) and all(map(is_open, named)):
        return frozenset([None])
    return frozenset(filter(is_open, named - {OTHER_PORTS}))


def _exposed(settings: Settings) -> frozenset[int | None]:
    """Without "*": to let the tree connect to every port would open the host's servers to it."""
    ports = frozenset(port for entry in settings.expose if entry != "*" for port in port_range(entry))
    if len(ports) > expose.MOST_PUBLISHED:
        raise WallError(f'on macOS `network.expose` takes at most {expose.MOST_PUBLISHED} ports, or "*".')
    return ports


def needs_of(settings: Settings) -> Needs:
    """A Mac has one loopback, so the tree needs leave to reach even its own servers."""
    ports, exposed = _host_ports(settings), _exposed(settings)
    return Needs(
        ports | exposed,
        frozenset([None]) if None in ports or "*" in settings.expose else exposed,
        settings.macos_allow,
        settings.environment.get("PATH", ""),
        settings.approval.timeout,
        preferences=settings.macos_preferences,
        scratch=tuple(os.fsencode(os.path.realpath(it)) for it in (settings.cache, settings.home.folder)),
        xcode=macos_tools.xcode(SYSTEM.developer),
    )


def profile_text(settings: Settings) -> str:
    """The profile of a run without a gate, with examples for what each run picks anew."""
    own = folders.name_folders(SYSTEM.temp, "RUN")
    plan = ProfilePlan(needs_of(settings), own, Marks(b"pinfold.RUN"), _EXAMPLE_PORT, None, gated=False)
    plan = plan.in_workspace(settings.guard.files.workspace)
    return profile.compile_profile(settings.guard._replace(commands=_shim_plan(settings).commands), plan)


def _shim_plan(settings: Settings) -> ShimPlan:
    asks = settings.approval.policy == "ask"
    return plan_shims(settings.guard.commands, settings.environment.get("PATH", ""), asks, SYSTEM.temp)


def _named(rules: Iterable[CommandRule]) -> list[str]:
    return list(dict.fromkeys(f"commands.{it.action} `{it.text}` ({it.source})" for it in rules))


def _warnings(settings: Settings) -> Iterator[str]:
    """Where a run without the gate does other than the policy says."""
    closed = _named(_shim_plan(settings).widened)
    if settings.approval.policy == "ask":
        questions = (it for it in settings.guard.files.rules if it.kind.startswith("ask"))
        closed += dict.fromkeys(f"filesystem.{it.kind} `{it.text}` ({it.source})" for it in questions)
    if closed:
        names = some(closed, _MOST_NAMED)
        yield f"Without the gate, nobody is asked, and the whole place is closed: {names}."
    if settings.guard.audit_reads:
        yield "Without the gate, allowed reads are not logged, whatever `audit.reads` says."


def _choose(settings: Settings) -> tuple[MacHelper | None, str]:
    """The gate, or why there is none."""
    if not os.access(SYSTEM.sandbox_exec, os.X_OK):
        raise WallError(
            f"{SYSTEM.sandbox_exec} is missing. Endpoint Security alone cannot stand in for it, as it "
            "sees no IP traffic and so cannot hold the network. Update pinfold, or run it in a Linux VM."
        )
    try:
        return open_gate(SYSTEM), ""
    except WallError as error:
        why = str(error)
    lost = _named(_shim_plan(settings).lost)
    if settings.guard.audit_reads and "accept-loss" in settings.forbidden:
        lost.append("audit.reads")
    if lost:
        raise WallError(
            f"on macOS it takes the gate to enforce {some(lost, _MOST_NAMED)}, but {why}. Install the gate "
            "(docs/macos.md), or keep to command rules that name a program without a signature, or a `path`."
        )
    return None, why


def _notes(settings: Settings, gated: bool) -> Iterator[str]:
    if not gated:
        plan = _shim_plan(settings)
        yield "Lost without the gate: questions on files, records of allowed actions, and the process chain."
        yield from _warnings(settings)
        for title, rules in (
            ("Kept by shims on PATH", plan.shimmed),
            ("Not on PATH, so not enforced", plan.idle),
        ):
            if rules:
                yield f"{title}: " + ", ".join(dict.fromkeys(it.text for it in rules))
    if services.keeps_bootstrap_port(settings.guard.files.mode, needs_of(settings).services):
        yield "A process can have launchd start a job that is already loaded. Strict mode closes that."
    yield "Only programs that use the proxy variables reach hosts. /tmp is closed: use $TMPDIR."
    yield "Seatbelt's denials are logged only for an administrator's account."


def describe(settings: Settings) -> Description:
    gate, why = _choose(settings)
    if gate:
        gate.close()
    why = "with the Endpoint Security gate" if gate else f"alone, since {why}"
    return Description(SeatbeltWall.name, why, tuple(_notes(settings, bool(gate))))


def open_wall(settings: Settings, terminal: str | None) -> Wall:
    free = []
    for port in sorted(filter(None, _exposed(settings))):
        try:
            expose.listen(port).close()
            free.append(port)
        except ValueError as error:  # With that port, the tree could reach the program that holds it.
            print(f"pinfold: {error}. This run does without it.", file=sys.stderr, flush=True)
    needs = needs_of(settings._replace(expose=(*free, *{"*"}.intersection(settings.expose))))
    keeper = command_for("fsguard.macos.launch.keeper")
    gate, asks = _choose(settings)[0], settings.approval.policy == "ask"
    for warning in () if gate else _warnings(settings):
        print(f"pinfold: {printable(warning)}", file=sys.stderr, flush=True)
    wall = ShimmedWall(settings.guard, needs, terminal, SYSTEM, keeper, gate, asks)
    wall.environment |= macos_tools.pip_variables(settings.workspace, needs.search_path)
    return wall
