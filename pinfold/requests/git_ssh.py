"""Fetching and pushing by ssh. The user's ssh runs outside, and only its streams reach the tree."""

import contextlib
import os
import re
import shlex
import threading
from collections.abc import Callable
from typing import IO

from egress.protocols import git
from egress.rules.hosts import Verdict
from fsguard.codec import ProtocolError
from pinfold.accounts import pushing, remotes, ssh
from pinfold.log.hints import allow_line
from pinfold.log.record import Record
from pinfold.policy.git_urls import GitUrl
from pinfold.policy.settings import Settings
from pinfold.proxy.push import Piece, Reading
from pinfold.requests.call import CHUNK, Call, RefusedError
from pinfold.requests.messages import GitSsh

LFS_SECONDS = 120
# How long the answer about an upload stands. git-lfs tries one service after another.
UPLOAD_SECONDS = 20
# What a shell and git-shell exit with for a command that they do not have.
NO_SUCH_COMMAND = (127, 128)
# A test suite may start a server of its own, with keys of its own.
LOOPBACK = ("localhost", "127.0.0.1", "::1")
OWN = Verdict("allow", "this repository's remotes", "built-in")
FOREIGN = Verdict("deny", "not listed", "default", "it is not a remote that you set", "unlisted")


def has_keys_inside(settings: Settings, home: str) -> bool:
    """Whether the policy hands the tree the user's agent or a key, so that an ssh inside can sign in."""
    agent = os.fsencode(os.path.realpath(settings.environment.get("SSH_AUTH_SOCK", "/")))
    names = os.listdir(f"{home}/.ssh") if os.path.isdir(f"{home}/.ssh") else ()
    keys = (f"{home}/.ssh/{it}" for it in names if not re.search(r"^known_hosts|^allowed_signers|\.pub$", it))
    return settings.guard.decide_socket(agent).action == "allow" or any(
        settings.guard.files.decide("read", os.fsencode(os.path.realpath(it))).action != "deny" for it in keys
    )


def require(call: Call, record: Record, what: str, lasts: float = 0) -> None:
    if (record := call.settle(record, lasts)).decision != "allow":
        line = allow_line(record)
        fix = f" To allow it, run this outside: {line}" if line else ""
        raise RefusedError(f"{what} is refused ({pushing.reason(record)}).{fix}")


def serve(call: Call, request: GitSsh) -> int | None:
    """Judges a git service's remote, host and any push, and relays it through the user's ssh outside.

    Gives the exit status, or None to have the tree run ssh itself.
    """
    context, outside = call.context, call.context.outside()
    user, _, host = request.host.rpartition("@")
    wanted = GitUrl("ssh", user, host, request.port or None, request.path)
    home = outside.expand("~/")
    try:
        known = remotes.read(outside, context.settings.remotes)
    except ValueError:
        if has_keys_inside(context.settings, home):
            return None
        raise
    remote, operation = ssh.find_remote(known.all, wanted), ssh.SERVICES.get(request.service)
    if not (remote and operation):
        if (not remote and host in LOOPBACK) or has_keys_inside(context.settings, home):
            return None
        if not operation:
            raise ValueError(
                f"only git's own services are run by ssh, and not {shlex.quote(request.service)}"
            )
        require(call, pushing.record_of("remote", str(wanted), FOREIGN, operation), str(wanted))
    assert remote
    host, port = ssh.destination(outside, remote)
    reach = pushing.record_of("net", host, ssh.host_verdict(context.hosts, remote, host, port), "", port=port)
    require(call, reach._replace(route="ssh"), f"the host {host}")
    call.settle(pushing.record_of("remote", str(remote), OWN, operation))
    if request.service.endswith(" upload"):
        require(
            call, pushing.upload_record(context.settings.pushes, str(remote)), "the upload", UPLOAD_SECONDS
        )
    options = ("-o", "SendEnv=GIT_PROTOCOL") if request.version_2 else ()
    words = [*ssh.command(outside, remote, *options), ssh.remote_command(request.service, remote)]
    if request.service.startswith("git-lfs-authenticate"):
        return authenticate(call, words, remote)
    if request.service.startswith("git-lfs-transfer") and may_issue_tokens(call, words, remote):
        return 1  # git-lfs goes on to `git-lfs-authenticate`.
    process = call.start(words, {"GIT_PROTOCOL": "version=2"} if request.version_2 else None)
    assert process.stdin and process.stdout and process.stderr

    def judged() -> bytes | None:
        return judge_push(call, remote, known.defaults) if operation == "push" else b""

    call.open_input()
    sending, errors = (
        in_thread(send, call, process.stdin, judged),
        in_thread(copy, process.stderr, call.write_error),
    )
    copy(process.stdout, call.write)
    status = process.wait()
    errors.join(0.2)  # A connection that ssh keeps for later use may hold the pipe open.
    if operation == "push" and status == 0:
        sending.join()  # After a refusal git still sends its pack, and only then reads why.
    return status


def in_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread


def copy(source: IO[bytes], write: Callable[[bytes], None]) -> None:
    with source, contextlib.suppress(OSError):
        while data := source.read(CHUNK):
            write(data)


def send(call: Call, sink: IO[bytes], judged: Callable[[], bytes | None]) -> None:
    """Pass the tree's input on. `judged` reads its start, and gives None if none of it may pass."""
    with sink, contextlib.suppress(OSError):
        if (data := judged()) is None:
            sink.write(git.FLUSH)  # To the remote, this is a push with nothing to do.
            sink.close()
            while call.read():
                pass
            return
        while data or (data := call.read()):
            data = data[sink.write(data) :]


def read_push(call: Call, data: bytearray) -> git.Push | None:
    """Has a confined process parse the tree's input, which gathers in `data`. Raises ValueError."""
    with contextlib.closing(call.context.start_helper("pinfold.proxy.push", [Reading])) as reader:
        while len(data) < git.LONGEST_START and (more := call.read()):
            data += more
            try:
                reader.channel.send(Piece(more))
                reading, descriptors = reader.channel.receive()
                if descriptors or not isinstance(reading, Reading):
                    raise ProtocolError("it sent a descriptor")
            except (EOFError, ConnectionError):
                raise ValueError("the process that reads it has ended") from None
            except ProtocolError as error:
                call.context.fail(f"the reader of a push has failed ({error}), so the command was ended")
                return None
            if reading.problem:
                raise ValueError(reading.problem)
            if reading.push:
                return reading.push
    return None


def judge_push(call: Call, remote: GitUrl, defaults: frozenset[str]) -> bytes | None:
    """All that was read, once each of the push's refs has passed."""
    try:
        if not (push := read_push(call, data := bytearray())):
            return None
    except ValueError as error:
        call.settle(pushing.malformed_record(str(remote), str(error)))
        call.write(git.packet(f"ERR pinfold: {error}\n".encode()))
        return None
    records = pushing.records(call.context.settings.pushes, push, str(remote), defaults)
    # Nobody is asked about a part of what is refused anyway, and the log does not show it as pushed.
    for record in sorted(records, key=lambda it: (it.decision != "deny", it.decision != "ask")):
        if (record := call.settle(record)).decision != "allow":
            call.write(git.refusal(push, pushing.reasons(push, record)))
            return None
    return bytes(data)


def may_issue_tokens(call: Call, words: list[str], remote: GitUrl) -> bool:
    """GitLab's `git-lfs-transfer` hands the client the user's token. A server with no HTTPS side has none."""
    asking = [*words[:-1], ssh.remote_command("git-lfs-authenticate download", remote)]
    return call.run(asking, b"", LFS_SECONDS)[0] not in NO_SUCH_COMMAND


def authenticate(call: Call, words: list[str], remote: GitUrl) -> int:
    from pinfold.accounts import lfs

    status, answer, errors = call.run(words, b"", LFS_SECONDS)
    call.write_error(errors)
    if status == 0:
        loans = [it for it in call.context.supplies if isinstance(it, lfs.Loan) and it.remote == remote]
        call.write(lfs.without_token(answer, loans))
    return status
