"""`pinfold proxy`: the proxy and the DNS responder alone, for a container or a virtual machine."""

import argparse
import contextlib
import functools
import os
import select
import signal
import socket
import sys
from ipaddress import ip_address

from egress.rules.names import is_address, join_host_port, normalise, parse_port, split_authority
from egress.transport.dial import family_of, is_own
from pinfold import optional
from pinfold.atomic import write_atomically
from pinfold.cli.output import complain
from pinfold.errors import PinfoldError
from pinfold.loading import load_for_proxy
from pinfold.policy import options
from pinfold.policy.settings import Settings
from pinfold.proxy.messages import Role
from pinfold.reports.summary import summarise
from pinfold.run.outlet import Outlet
from pinfold.run.services import Frontend, Services

PASSWORD_VARIABLE = "PINFOLD_PROXY_PASSWORD"
STAND_IN_FILE = "stand-ins.env"

Endpoint = tuple[str, int]


def endpoint(text: str) -> Endpoint:
    host, port = ("", text) if text.isdigit() else split_authority(text)
    with contextlib.suppress(ValueError):
        address = "127.0.0.1" if host in ("", "localhost") else normalise(host)
        if port is not None and is_address(address):
            return address, 0 if port == "0" else parse_port(port)
    raise argparse.ArgumentTypeError(f"`{text}` is not a port, or an address and a port as in 127.0.0.1:3128")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_policy_arguments(parser)
    for flag, default, what in (
        ("--listen", "127.0.0.1:3128", "HTTP, CONNECT and SOCKS5"),
        ("--dns-listen", "127.0.0.1:5053", "DNS, over UDP and TCP"),
    ):
        summary = f"where to serve {what} (default: {default})"
        parser.add_argument(flag, metavar="[ADDRESS:]PORT", type=endpoint, default=default, help=summary)
    parser.add_argument("--export", metavar="FOLDER", help="write the CA and the secrets' stand-ins here")
    parser.epilog = (
        f"Port 0 picks a free one. With ${PASSWORD_VARIABLE} set, clients must give that password."
    )


def bind(flag: str, place: Endpoint, kind: socket.SocketKind) -> socket.socket:
    listener = socket.socket(family_of(place[0]), kind)
    try:
        if kind == socket.SOCK_STREAM:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(place)
        if kind == socket.SOCK_STREAM:
            listener.listen()
    except OSError as error:
        listener.close()
        raise PinfoldError(
            f"cannot listen on {join_host_port(*place)}: {error.strerror}. Give another place with {flag}."
        ) from None
    return listener


def refuse_loop(outlet: Outlet, address: str, port: int) -> None:
    """A shell that was set up for the proxy's clients names the proxy itself in its variables."""
    for proxy in filter(None, outlet.upstream[:2] if outlet.upstream else ()):
        host = "127.0.0.1" if proxy.host == "localhost" else proxy.host
        is_here = host == address or (
            ip_address(address).is_unspecified and is_address(host) and is_own(host)
        )
        if is_here and proxy.port == port:
            raise PinfoldError(
                f"the upstream proxy {proxy} is this proxy itself. "
                'Unset the proxy variables, or set network.upstream = "".'
            )


def export(outlet: Outlet, folder: str | None) -> None:
    if outlet.inspection is None or outlet.gathered is None:
        return
    if folder is None:
        raise PinfoldError(
            "this policy inspects hosts, so clients need this proxy's CA. Add --export FOLDER to get it."
        )
    os.makedirs(folder, exist_ok=True)
    for name, content in outlet.inspection.files.items():
        write_atomically(os.path.join(folder, name), content, 0o644)
    stand_ins = "".join(f"{name}={value}\n" for name, value in outlet.gathered.variables.items())
    write_atomically(os.path.join(folder, STAND_IN_FILE), stand_ins.encode())


def serve(
    settings: Settings, frontend: Frontend, outlet: Outlet, sockets: dict[Role, socket.socket]
) -> Services:
    """Until a signal comes, or the proxy fails."""

    def reload() -> options.Reload:
        return "whole" if services.take_up(frontend.load(())) else "other proxy"

    signalled, wake = os.pipe()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: os.write(wake, b"!"))
    with contextlib.closing(Services(settings, frontend, outlet, os.environ, reload)) as services:
        services.start_proxy(
            [(role, listener.fileno()) for role, listener in sockets.items()],
            token=os.environ.get(PASSWORD_VARIABLE) or None,
            real_addresses=True,
        )
        places = (join_host_port(*it.getsockname()[:2]) for it in (sockets["proxy"], sockets["dns_udp"]))
        print("proxy http://{}\ndns {}".format(*places), flush=True)
        select.select([signalled, services.failed], [], [])
    return services


def main(arguments: argparse.Namespace) -> int:
    chosen, cwd = options.from_arguments(arguments), os.getcwd()
    load = functools.partial(load_for_proxy, chosen, os.environ, cwd)
    settings = load()
    frontend = Frontend(
        lambda _: load(ask=False), optional.answer_saver(chosen, os.environ, cwd), optional.export_log
    )
    # Others may reach this port, and whoever knows a stand-in can use its secret.
    outlet = Outlet(settings, os.environ, salt=os.urandom(16).hex())
    with (
        bind("--listen", arguments.listen, socket.SOCK_STREAM) as proxy,
        bind("--dns-listen", arguments.dns_listen, socket.SOCK_STREAM) as dns_tcp,
        bind("--dns-listen", dns_tcp.getsockname()[:2], socket.SOCK_DGRAM) as dns_udp,
    ):
        refuse_loop(outlet, *proxy.getsockname()[:2])
        export(outlet, arguments.export)
        if not (os.environ.get(PASSWORD_VARIABLE) or ip_address(arguments.listen[0]).is_loopback):
            complain(
                f"whoever reaches this port can use the proxy. To prevent that, set {PASSWORD_VARIABLE}."
            )
        services = serve(settings, frontend, outlet, {"proxy": proxy, "dns_udp": dns_udp, "dns_tcp": dns_tcp})
    # After a hang-up there is nowhere to write.
    with contextlib.suppress(OSError):
        for problem in services.problems:
            complain(problem)
        print(summarise(services.log, services.settings.routine), end="", file=sys.stderr)
    if services.failure:
        raise services.failure
    return 0
