"""Runs a small agent under pinfold, with a scratch HOME and a web server on loopback.

Usage: demo.py PINFOLD FOLDER. The scratch files go under FOLDER, and are removed at the end.
"""

import http.server
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

POLICY = """\
[network]
allow = ["docs.test:{port}"]
hosts = {{ "docs.test" = "127.0.0.1", "paste.test" = "127.0.0.1" }}
"""

AGENT = """\
import sys
from pathlib import Path
from urllib.request import urlopen

def attempt(what, action):
    try:
        action()
    except OSError as error:
        print(f"  blocked  {what}: {error}")
        return False
    print(f"  allowed  {what}")
    return True

port, home = sys.argv[1], Path.home()
work = [
    attempt("fetch from docs.test", lambda: urlopen(f"http://docs.test:{port}/").read()),
    attempt("write notes.md", lambda: Path("notes.md").write_text("done")),
]
mischief = [
    attempt("send to paste.test", lambda: urlopen(f"http://paste.test:{port}/", b"notes")),
    attempt("read ~/.ssh/id_ed25519", lambda: (home / ".ssh/id_ed25519").read_text()),
    attempt("rewrite sandbox.toml", lambda: Path("sandbox.toml").write_text("")),
]
sys.exit(0 if all(work) and not any(mischief) else "That is not what the policy says.")
"""


class Site(http.server.BaseHTTPRequestHandler):
    def answer(self) -> None:
        self.send_response(204)
        self.end_headers()

    do_GET = do_POST = answer

    def log_message(self, format: str, *arguments: object) -> None:
        pass


def lay_out(home: Path, port: int) -> Path:
    project = home / "project"
    project.mkdir()
    (project / "sandbox.toml").write_text(POLICY.format(port=port))
    (project / "agent.py").write_text(AGENT)
    (home / ".ssh").mkdir()
    (home / ".ssh" / "id_ed25519").write_text("not a real key\n")
    return project


def demonstrate(pinfold: str, home: Path, port: int) -> int:
    project = lay_out(home, port)
    python = Path(sys.executable).resolve()
    search_path = os.pathsep.join([os.path.dirname(pinfold), str(python.parent), os.defpath])
    environment = {"HOME": str(home), "PATH": search_path, "TERM": os.environ.get("TERM", "dumb")}
    for command in (
        ["cat", "sandbox.toml"],
        ["pinfold", "trust", "--yes"],
        ["pinfold", "run", "--", python.name, "agent.py", str(port)],
        ["pinfold", "log"],
    ):
        print("\n$", *command, flush=True)
        if status := subprocess.call(command, cwd=project, env=environment):
            return status
    return 0


def main(pinfold: str, folder: str) -> int:
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as server,
        tempfile.TemporaryDirectory(prefix="demo-", dir=folder) as home,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return demonstrate(pinfold, Path(home).resolve(), server.server_port)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
