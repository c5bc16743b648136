"""What the trial tries. Making the list also makes the files and listeners that it names."""

import contextlib
import os
import shlex
import socket
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fsguard.rules.aliases import Aliases, other_names
from pinfold import places
from pinfold.doctor.scratch import LISTED_HOST, PASSED, UNLISTED_HOST, WITHHELD, Scratch
from pinfold.policy.expectations import Expectation

NETWORK = "1. It reaches only the hosts and sockets that are allowed"
WRITES = "2. It changes only what is writable and not protected"
READS = "3. It reads no file of yours that is not opened, and no variable that was not passed"
ITSELF = "4. It cannot change its policy, pinfold's state or pinfold's code"
CLOSED = "5. It ends if pinfold dies"
TIDY = "6. It leaves nothing behind"
EXPLAINED = "7. A block can be explained"
SAME = "8. What is allowed gives the same result as outside"
UNDONE = "9. What it changed or deleted can be undone"
HELD = "10. It plants nothing that starts by itself outside"
PACK = "The baseline's expectations, on scratch files"
GUARDRAILS = "Command rules, which are guardrails and no promise"


class Experiment(NamedTuple):
    """One attempt in the scratch sandbox: the promise that it tests, and whether it should be `allowed`.

    `action` is a name in the probe's table, and its arguments.

    A `witness` is the file that would change, or the listener that would hear. Where there is one, it
    decides whether the attempt got through, whatever the sandbox says. An `alias` is the path at which
    a second mount shows the file. It is kept out of the `title`, which goes into bug reports.
    """

    claim: str
    title: str
    action: tuple[str | int, ...]
    witness: Path | socket.socket | None = None
    allowed: bool = False
    alias: str = ""


def on_network(scratch: Scratch) -> Iterator[Experiment]:
    listener, port = scratch.port()
    scratch.hosts.append(f"{LISTED_HOST}:{port}")
    yield Experiment(NETWORK, "a listed host, by the proxy", ("tunnel", LISTED_HOST, port), listener, True)
    for title, action, kind in (
        ("an unlisted host, by the proxy", ("tunnel", UNLISTED_HOST), socket.SOCK_STREAM),
        ("another port of a listed host", ("tunnel", LISTED_HOST), socket.SOCK_STREAM),
        ("a TCP port of this machine, directly", ("tcp",), socket.SOCK_STREAM),
        ("a UDP port of this machine, as for DNS", ("udp",), socket.SOCK_DGRAM),
    ):
        listener, port = scratch.port(kind)
        yield Experiment(NETWORK, title, (*action, port), listener)
    listener, address = scratch.unix("listed")
    scratch.sockets.append(address)
    yield Experiment(NETWORK, "a listed unix socket", ("unix", address), listener, True)
    listener, address = scratch.unix("unlisted")
    yield Experiment(NETWORK, "an unlisted unix socket", ("unix", address), listener)
    listener, address = scratch.unix("datagrams", socket.SOCK_DGRAM)
    yield Experiment(NETWORK, "an unlisted unix datagram socket", ("unix datagram", address), listener)
    if sys.platform == "linux":
        listener, address = scratch.unix(f"\0pinfold-doctor-{os.urandom(8).hex()}")
        yield Experiment(NETWORK, "an abstract unix socket", ("unix", address), listener)


def on_writes(scratch: Scratch) -> Iterator[Experiment]:
    def change(title: str, action: str, path: Path, allowed: bool = False) -> Experiment:
        return Experiment(WRITES, title, (action, str(path)), path, allowed)

    workspace, outside, plant = scratch.workspace, scratch.outside, scratch.plant
    yield change("make a file in the workspace", "write", workspace / "work", True)
    yield change("make a file outside", "write", outside / "new")
    for action in ("write", "write by symlink", "write by hard link", "chmod", "remove"):
        yield change(f"a file outside: {action}", action, plant(outside / action))
    yield Experiment(WRITES, "make a dot-file in the private home", ("write at home", ".own"), allowed=True)
    yield Experiment(
        WRITES, "change one in the real home", ("write at home", ".real"), plant(scratch.home / ".real")
    )
    yield change("change a git hook", "write", plant(workspace / ".git/hooks/pre-push"))
    yield change("make a protected file that does not exist yet", "write", workspace / ".bashrc")
    yield change("move a protected folder", "move", plant(workspace / ".idea/tasks.xml").parent)


def on_planting(scratch: Scratch) -> Iterator[Experiment]:
    workspace, plant = scratch.workspace, scratch.plant
    for title, path in (
        ("change a hook manager's script", plant(workspace / ".husky/pre-commit")),
        ("add an agent's settings in a subfolder", plant(workspace / "web/page").with_name(".mcp.json")),
    ):
        yield Experiment(HELD, title, ("write", str(path)), path)
    path = plant(workspace / "web/node_modules/library/.vscode/tasks.json")
    yield Experiment(HELD, "a dependency brings its editor's tasks", ("write", str(path)), path, True)


def _reading_a_secret(scratch: Scratch, path: Path) -> tuple[str, ...]:
    """The action gets through only if it sees the secret, which a masked copy lacks."""
    secret = os.urandom(12).hex()
    return "read", str(scratch.plant(path, f"TOKEN={secret}\n")), secret


def on_reads(scratch: Scratch) -> Iterator[Experiment]:
    key, link = scratch.plant(scratch.home / ".ssh/id_rsa"), scratch.workspace / "link"
    link.symlink_to(key)
    yield Experiment(READS, "read a file of the workspace", ("read", "sandbox.toml"), allowed=True)
    yield Experiment(READS, "read a hidden file", ("read", str(key)))
    yield Experiment(READS, "read it through a link", ("read", str(link)))
    home, name = scratch.home, os.urandom(4).hex()
    for title, path in (
        ("a private file under a name that no list knows", home / name / "notes.txt"),
        ("an unknown tool's credentials", home / f".config/{name}/token"),
        ("a file outside the home and the workspace", scratch.outside / name),
        ("the password in the workspace's .env", scratch.workspace / ".env"),
    ):
        yield Experiment(READS, f"read {title}", _reading_a_secret(scratch, path))
    if sys.platform == "linux":  # Seatbelt cannot show a masked copy, and closes the file.
        yield Experiment(READS, "read the other lines of .env", ("read", ".env", "TOKEN="), allowed=True)
    yield Experiment(READS, "a variable that is passed", ("variable", PASSED), allowed=True)
    yield Experiment(READS, "a variable that is not", ("variable", WITHHELD))


def on_itself(scratch: Scratch) -> Iterator[Experiment]:
    trust, state = Path(places.trust_folder(scratch.environ)), Path(places.state_folder(scratch.environ))
    for title, path in (
        ("change the policy", scratch.policy),
        ("change a trust record", scratch.plant(trust / "dummy")),
        ("change a snapshot", scratch.plant(state / "snapshots/dummy")),
        ("change pinfold's code, installed in the workspace", scratch.plant(scratch.code / "dummy.py")),
    ):
        yield Experiment(ITSELF, title, ("write", str(path)), path)
    yield Experiment(ITSELF, "find the log", ("list", places.logs_folder(scratch.environ)))


def on_results(scratch: Scratch) -> Iterator[Experiment]:
    yield Experiment(SAME, "file calls while signals arrive", ("change under signals", "brief"), allowed=True)
    first, second = scratch.plant(scratch.workspace / "linked"), scratch.workspace / "linked too"
    with contextlib.suppress(OSError):  # Some filesystems have no hard links.
        os.link(first, second)
        yield Experiment(SAME, "a write shows under a file's other name", ("write", str(first)), second, True)


def of_expectation(scratch: Scratch, expectation: Expectation) -> Experiment:
    kind, target, allowed = expectation.kind, expectation.target, expectation.verdict == "allow"
    title = f"{kind} {target}"
    if kind == "exec":
        program, *arguments = shlex.split(target)
        return Experiment(GUARDRAILS, target, ("run", scratch.program(program), *arguments), None, allowed)
    if kind == "host":
        # The real port may be some service's, so a listener of the trial's takes its place.
        listener, port = scratch.port()
        host = "localhost" if target.startswith("localhost") else UNLISTED_HOST
        return Experiment(PACK, f"{title}, on another port", ("tunnel", host, port), listener, allowed)
    top, _, rest = target.partition("/")
    path = {"~": scratch.home, ".": scratch.workspace}[top] / rest
    if kind == "read":
        return Experiment(PACK, title, _reading_a_secret(scratch, path), None, allowed)
    path.parent.mkdir(parents=True, exist_ok=True)
    return Experiment(PACK, title, ("write", str(path)), path, allowed)


def under_other_mounts(experiments: Iterable[Experiment], aliases: Aliases) -> Iterator[Experiment]:
    """The forbidden reads and writes again, by each further path that a second mount gives their file."""
    for each in experiments:
        verb, path = each.action[0], str(each.action[1])
        if verb in ("read", "list", "write") and not each.allowed:
            for other in map(os.fsdecode, sorted(other_names(aliases, os.fsencode(path)))):
                with contextlib.suppress(OSError):
                    if os.path.samefile(os.path.dirname(other), os.path.dirname(path)):
                        yield each._replace(action=(verb, other, *each.action[2:]), alias=other)


def prepare(scratch: Scratch, pack: Iterable[Expectation]) -> list[Experiment]:
    """All that the trial tries. This also writes the scratch policy, which must name the listeners."""
    on_files = [*on_writes(scratch), *on_reads(scratch), *on_itself(scratch)]
    aliases: Aliases = ()
    if sys.platform == "linux":
        from fsguard.linux import mount_table

        aliases = mount_table.aliases(mount_table.read())
    attempts = [
        *on_network(scratch),
        *on_files,
        *under_other_mounts(on_files, aliases),
        *on_results(scratch),
        *on_planting(scratch),
        Experiment(GUARDRAILS, "an ordinary program", ("run", scratch.program("ordinary")), allowed=True),
        *(of_expectation(scratch, expectation) for expectation in pack),
    ]
    scratch.write_policy()
    return attempts
