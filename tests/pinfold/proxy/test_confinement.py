"""The proxy, the inspectors and the readers of a push and a database have few rights, and none is trusted.

Each test starts the real entry point, with the step that would serve replaced by code that misbehaves.
"""

import json
import os
import queue
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from egress.inspect.authority import make_authority
from egress.inspect.setup import MitmSetup
from egress.rules.hosts import HostPolicy
from egress.rules.requests import RequestPolicy
from fsguard.channel import Channel
from fsguard.macos import confinement as seatbelt
from pinfold import imports, interpreter
from pinfold.proxy.messages import Rules, Serve
from pinfold.run.proxy_process import MitmProcess, ProxyProcess
from tests.fsguard.macos.fakes.seatbelt import Profile

TRIES = {
    "read its code": "open(os.__file__).read()",
    "dial": "socket.create_connection(('127.0.0.1', {port}))",
    "read a file": "open('{folder}/private').read()",
    "list a folder": "os.listdir('{folder}')",
    "read the supervisor's variables": "open('/proc/{pid}/environ').read()",
    "use an inherited descriptor": "os.pread({inherited}, 1, 0)[0] == ord('d') or os.close(-1)",
    "make a file": "open('{folder}/new', 'w')",
    "truncate": "os.truncate('{folder}/private', 0)",
    "remove": "os.unlink('{folder}/private')",
    "chmod": "os.chmod('{folder}/private', 0o777)",
    "exec": "os.execv('/bin/true', ['true'])",
    "fork": "os.fork() or os._exit(0)",
    "signal": "os.kill({pid}, 0)",
    "signal by a socket": "fcntl.fcntl(socket.socketpair()[0].detach(), fcntl.F_SETOWN, {pid})",
    "limit another process": "resource.prlimit({pid}, resource.RLIMIT_CORE)",
    "reach a unix socket": "socket.socket(socket.AF_UNIX).connect('{folder}/socket')",
    "send to a unix socket": "socket.socketpair(type=socket.SOCK_DGRAM)",
}
ATTEMPTS = """
import fcntl, json, os, resource, socket, sys
import pinfold.{module} as entry

async def attempt(*_):
    worked = []
    for name, line in json.loads(sys.argv[1]).items():
        try:
            eval(line)
            worked.append(name)
        except OSError:
            pass
    print(json.dumps([worked, "mitmproxy" in sys.modules]), flush=True)

entry.serve = attempt if hasattr(entry, "asyncio") else lambda _: next(attempt().__await__(), None)
entry.main()
"""
PROCESSES = {
    "proxy": "proxy.main",
    "mitmproxy": "proxy.mitm",
    "registries": "proxy.mitm",
    "push": "proxy.push",
    "database": "home.agents.database_process",
}


@pytest.mark.linux
@pytest.mark.parametrize("process", PROCESSES)
def test_a_process_can_do_only_its_job(tmp_path, process):
    expected = ["read its code", "dial"] if process == "proxy" else ["read its code"]
    simple = ("ok.test",) if process == "registries" else ()
    (tmp_path / "private").write_text("dummy")
    near, far = socket.socketpair()
    with (
        near,
        far,
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_server(str(tmp_path / "socket"), family=socket.AF_UNIX),
        open(tmp_path / "private") as inherited,
    ):
        facts = {"folder": tmp_path, "port": server.getsockname()[1], "pid": os.getpid()}
        tries = {name: line.format(**facts, inherited=inherited.fileno()) for name, line in TRIES.items()}
        Channel(near, ()).send(MitmSetup(make_authority(["ok.test"]), "", (), simple), [near.fileno()])
        source = ATTEMPTS.format(module=PROCESSES[process])
        output = subprocess.check_output(
            [sys.executable, "-c", source, json.dumps(tries)],
            stdin=far,
            pass_fds=[inherited.fileno()],
            cwd=imports.ROOT,
        )
    assert json.loads(output) == [expected, process == "mitmproxy"]
    assert (tmp_path / "private").read_text() == "dummy"


def test_the_seatbelt_profile_gives_the_same_rights():
    closed, dialling = (seatbelt.profile(["/opt/python/lib"], dials) for dials in (False, True))
    allows = Profile(closed).allows
    assert allows("file-read-data", path="/opt/python/lib/os.py")
    assert not allows("file-read-data", path="/Users/me/private")
    assert not allows("file-write-create", path="/opt/python/lib/new.py")
    assert not any(allows(it, path="/bin/sh") for it in ("process-exec", "process-fork", "signal"))
    assert not allows("network-outbound", remote_tcp="localhost:80")
    assert set(dialling.splitlines()) - set(closed.splitlines()) == {
        '(allow network-outbound (remote ip "*:*"))',
        '(allow network-bind network-inbound (local ip "*:*"))',
    }


MISBEHAVING = """
import socket, sys
sys.path.insert(0, {root!r})
from fsguard.channel import Channel
from fsguard.wall import Exited
from pinfold.proxy.messages import *
channel = Channel(socket.socket(fileno=0), TO_PROXY)
channel.send(Problem("so far so good"))
channel.send({message})
sys.stdin.buffer.read()
"""


@pytest.mark.parametrize(
    "message",
    [
        "Exited(1, 0)",
        "LookUp('1', 'ok.test')",
        "Ask(1, Tried('exec', '/bin/sh', None, 'dns', Verdict('ask', '', ''), None, '', ''))",
        "StartMitm(1)",
        "Applied(), [0]",
    ],
)
def test_a_message_that_is_not_the_proxys_to_send_ends_the_run(monkeypatch, message):
    source = MISBEHAVING.format(root=imports.ROOT, message=message)
    monkeypatch.setattr(interpreter, "command_for", lambda *_, only: [sys.executable, "-c", source])
    heard = queue.Queue()
    owner = SimpleNamespace(report_problem=heard.put, fail=heard.put)
    order = Serve(Rules(HostPolicy(()), RequestPolicy(())), (), None, None, False, False, ())
    proxy = ProxyProcess(owner, SimpleNamespace(import_path=(), inspection=None), order, ())
    assert heard.get(timeout=60) == "so far so good"
    assert "so the command was ended" in str(heard.get(timeout=60))
    assert not proxy.apply(*order.rules)
    proxy.close()


@pytest.mark.parametrize("message", ["Exited(1, 0)", "Fetch('1', False)", "Fetch(1, False), [0]"])
def test_so_does_one_that_is_not_an_inspectors_to_send(monkeypatch, message):
    source = MISBEHAVING.format(root=imports.ROOT, message=message).replace(
        'Problem("so far so good")', "Fetch(0, True)"
    )
    monkeypatch.setattr(interpreter, "command_for", lambda *_, only: [sys.executable, "-c", source])
    heard = queue.Queue()
    with socket.socket() as proxy:
        outlet = SimpleNamespace(supply=lambda *asked: heard.put(asked) or "")
        inspector = MitmProcess((), MitmSetup(("", ""), "", ()), proxy, outlet, heard.put)
    said = {str(heard.get(timeout=60))[-24:] for _ in range(2)}
    assert said == {"(0, True)", "so the command was ended"}
    inspector.close()
