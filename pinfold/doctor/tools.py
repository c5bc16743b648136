"""Tries the user's own agent, git and toolchains under the user's policy, offline, in a scratch workspace."""

import contextlib
import glob
import os
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import IO, NamedTuple, NoReturn

from egress.rules.hosts import parse_rule
from fsguard.removal import remove_tree
from fsguard.wall import Exited, NotStarted
from pinfold import places
from pinfold.agents import AGENTS
from pinfold.errors import PinfoldError
from pinfold.log.record import HOST_KINDS, Record
from pinfold.policy.load import settings_as_written
from pinfold.policy.settings import Settings
from pinfold.policy.site import Sources
from pinfold.run.services import Frontend
from pinfold.run.start import enclose
from pinfold.run.supervision import Supervision

PATIENCE_SECONDS, LONGEST_OUTPUT = 60, 4096


class ToolJob(NamedTuple):
    """A small piece of a program's everyday work. Without a `preset`, it is tried under every policy."""

    preset: str
    program: str
    title: str
    script: str


JOBS = (
    ToolJob(
        "",
        "git",
        "makes a repository and a commit",
        "git init -q && git -c user.name=a -c user.email=a@example.com commit -qnm a --allow-empty "
        "--no-gpg-sign",
    ),
    *(ToolJob(agent.preset, agent.program, "starts", f"{agent.program} --version") for agent in AGENTS),
    ToolJob("github", "gh", "starts", "gh --version"),
    ToolJob(
        "python",
        "python3",
        "makes an environment, and loads TLS",
        "python3 -m venv --without-pip v && v/bin/python -c 'import ssl; ssl.create_default_context()'",
    ),
    ToolJob("python", "pip3", "lists packages", "pip3 list --disable-pip-version-check"),
    ToolJob("python", "uv", "makes an environment", "uv venv --offline"),
    ToolJob(
        "node",
        "node",
        "watches a folder, and lists interfaces",
        """node -e 'fs.watch(".").close(); os.networkInterfaces()'""",
    ),
    ToolJob(
        "node", "npm", "runs a script", """echo '{"scripts": {"a": "true"}}' >package.json && npm run a"""
    ),
    ToolJob(
        "rust", "cargo", "builds and runs a program", "cargo init -q --vcs none --name a && cargo run -q"
    ),
    ToolJob(
        "go", "go", "loads a module", "go mod init a && echo 'package a' >a.go && GOTOOLCHAIN=local go list"
    ),
    ToolJob("java", "java", "starts", "java -version"),
)


class JobOutcome(NamedTuple):
    """How a job went. `status` is None if it did not end in time, and `output` is the end of what it said."""

    job: ToolJob
    status: int | None
    output: str
    denials: tuple[Record, ...]

    @property
    def passed(self) -> bool:
        return self.status == 0


def jobs_for(presets: Collection[str], search_path: str) -> list[ToolJob]:
    """Those of the policy's presets whose program is installed."""
    return [it for it in JOBS if it.preset in ("", *presets) and shutil.which(it.program, path=search_path)]


def offline(settings: Settings) -> Settings:
    """With every host denied, and nobody asked. No secret is fetched, and no log is exported."""
    closed = [parse_rule("*:*", "deny", "doctor")]
    return settings._replace(
        hosts=settings.hosts.replace(vetoes=(*settings.hosts.vetoes, closed)),
        guard=settings.guard._replace(sockets=()),
        proxy=settings.proxy._replace(secrets=()),
        approval=settings.approval._replace(policy="never"),
        macos_allow=settings.macos_allow - {"local-ports"},
        expose=(),
        collectors=(),
        limits=(),
    )


@contextlib.contextmanager
def _scratch_workspace(environ: Mapping[str, str]) -> Iterator[str]:
    """It is removed afterwards, with the log and the private home that a run gives it."""
    workspace = os.path.realpath(tempfile.mkdtemp(prefix="pinfold-doctor-"))
    key = places.workspace_key(workspace)
    try:
        yield workspace
    finally:
        remove_tree(os.fsencode(workspace))
        for folder in (places.state_folder(environ), places.cache_folder(environ)):
            for path in glob.glob(f"{glob.escape(folder)}/*/{key}*"):
                remove_tree(os.fsencode(path)) if os.path.isdir(path) else os.unlink(path)


def _statuses(supervision: Supervision, count: int) -> dict[int, int]:
    """Those of the commands that end in time."""
    statuses: dict[int, int] = {}
    late, ring = os.pipe()
    (timer := threading.Timer(PATIENCE_SECONDS, os.write, (ring, b"."))).start()
    try:
        while len(statuses) < count and (report := supervision.wait(late)):
            if isinstance(report, Exited | NotStarted):
                statuses[report.number] = report.status if isinstance(report, Exited) else 126
    finally:
        timer.cancel()
        timer.join()
        os.close(late)
        os.close(ring)
    return statuses


def _unused(*_: object) -> NoReturn:
    raise PinfoldError("doctor saves no answer, and exports no log.")


def _ending(output: IO[bytes]) -> str:
    output.seek(max(output.seek(0, os.SEEK_END) - LONGEST_OUTPUT, 0))
    return output.read().decode(errors="replace").strip()


def try_tools(sources: Sources, jobs: Sequence[ToolJob], environ: Mapping[str, str]) -> list[JobOutcome]:
    """Runs the jobs in one sandbox under the user's policy, offline, and says how each went.

    The caller must have checked that the sources are trusted. Raises PinfoldError and WallError.
    """
    denials: list[Record] = []
    with _scratch_workspace(environ) as workspace, contextlib.ExitStack() as files:
        site = sources.site._replace(workspace=workspace, cwd=workspace)
        settings = offline(settings_as_written(sources._replace(site=site)))
        frontend = Frontend(lambda *_: settings, _unused, _unused, on_denial=denials.append)
        nothing = files.enter_context(open(os.devnull, "rb")).fileno()
        outputs = [files.enter_context(tempfile.TemporaryFile(dir=workspace)) for _ in jobs]
        with contextlib.closing(
            Supervision(enclose(settings, environ)(), settings, frontend, environ)
        ) as supervision:
            supervision.start_proxy()
            for number, (job, output) in enumerate(zip(jobs, outputs, strict=True), 1):
                words = ["/bin/sh", "-c", f"mkdir {job.program} && cd {job.program} && {job.script}"]
                streams = [nothing, output.fileno(), output.fileno()]
                supervision.spawn(number, words, workspace, streams, "own", job.program)
            statuses = _statuses(supervision, len(jobs))
        local = [it for it in denials if it.kind not in HOST_KINDS]
        return [
            # Seatbelt's denials do not say which command they are from.
            JobOutcome(
                job,
                statuses.get(number),
                _ending(output),
                tuple(it for it in local if it.task in (job.program, "")),
            )
            for number, (job, output) in enumerate(zip(jobs, outputs, strict=True), 1)
        ]
