"""`pinfold init`: writes and trusts a first sandbox.toml, from what the repository holds."""

import argparse
import contextlib
import itertools
import json
import os
import re
import shutil
import sys
import textwrap

from pinfold.agents import AGENTS, has_agent
from pinfold.cli.output import complain
from pinfold.errors import PinfoldError
from pinfold.escape import printable
from pinfold.home.repository import closed_parts
from pinfold.policy import discovery, edit, trust, widening
from pinfold.policy.compile import git
from pinfold.policy.discovery import POLICY_FILE
from pinfold.policy.layers import read_file
from pinfold.policy.load import settings_as_written
from pinfold.policy.options import Options, SrtFile, read_srt_file
from pinfold.policy.site import Site, Sources, within
from pinfold.reports.overview import five_lines
from pinfold.srt import claude
from pinfold.srt.conversion import convert

SIGNS = {
    "claude-code": ("CLAUDE.md", ".claude"),
    "codex": (".codex",),
    "gemini-cli": ("GEMINI.md", ".gemini"),
    "aider": (".aider.conf.yml", ".aiderignore"),
    "opencode": ("opencode.json", "opencode.jsonc", ".opencode"),
    "python": ("pyproject.toml", "requirements.txt", "setup.py", "Pipfile"),
    "node": ("package.json",),
    "rust": ("Cargo.toml",),
    "go": ("go.mod", "go.work"),
    "java": ("pom.xml", "build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts"),
}
DEEPEST, MOST_FOLDERS = 3, 5000
# Other people's code, what a build has made, and samples.
NOT_SEARCHED = (
    *("node_modules", "vendor", "third_party", "build", "dist", "target"),
    *("example", "examples", "fixtures", "test", "testdata", "tests"),
)
NO_PROJECT = ("CACHEDIR.TAG", "pyvenv.cfg", "conda-meta")

TEMPLATE = """\
# What `pinfold run -- COMMAND` may do in this repository. Commit this file.
# `pinfold log` shows what was blocked, and `pinfold allow` adds to the lists below.
version = 1

# compat: reads only this folder, system files and your toolchains, and has a home of its own.
# strict: also runs only installed programs. permissive: reads and writes all but secrets and start-up files.
mode = "compat"

{choices}
presets = {presets}

[network]
# Examples: "docs.python.org", "*.example.com", "github.com:22", "localhost:5432"
allow = []
# A host that is neither listed here nor in a preset is denied. With "ask", it is a question if you are there.
unlisted = "{unlisted}"
# expose = [3000]  # reach a server in the sandbox from your browser

[filesystem]
# This folder is writable, but for git's hooks and config, and editors' and agents' settings.
# Your other files are closed, and an untracked .env reads with its credentials masked.
# read = ["~/docs/design"]
# write = ["../shared-lib"]
# deny_write = ["*.pem"]
# deny_read = ["secrets"]  # hiding a name in this folder slows down every read

[commands]
# ask = ["kubectl delete"]
# deny = [{{ match = "terraform apply", reason = "Open a pull request instead" }}]

[env]
# Few variables reach the sandbox unless they are named.
# pass = ["MYAPP_*"]

[macos]
# A Mac has one loopback, so tests' servers on random ports need all of it, your own servers included.
# allow = ["local-ports"]  # Linux ignores this
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", metavar="NAME", action="append", default=[], help="add this preset too")
    parser.add_argument("--from-srt", metavar="FILE", help="convert srt's or Claude Code's settings")


def names_in(workspace: str) -> set[str]:
    """Those at the top, and in the folders where a monorepo keeps its projects. No link is followed."""
    names, folders = set[str](), [(workspace, 0)]
    for folder, depth in itertools.islice(folders, MOST_FOLDERS):
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
            if depth and not entries.keys().isdisjoint(NO_PROJECT):
                continue
            names.update(entries)
            inner = (it for name, it in entries.items() if name[0] != "." and name not in NOT_SEARCHED)
            folders += (
                (it.path, depth + 1) for it in inner if depth < DEEPEST and it.is_dir(follow_symlinks=False)
            )
    return names


def detected_presets(site: Site) -> list[str]:
    names = names_in(site.workspace)
    found = [preset for preset, signs in SIGNS.items() if names.intersection(signs)]
    repository = git.find_repository(site.workspace)
    urls = git.config_values(f"{repository.common}/config", b"url") if repository else []
    if any(re.match(r"(\w+://)?([^/@]+@)?github\.com[:/]", url) for _, url in urls):
        found.append("github")
    return found


def first_policy(site: Site, asked: list[str]) -> tuple[list[str], bytes]:
    presets = list(dict.fromkeys([*asked, *detected_presets(site)]))
    if not has_agent(presets):  # The repository names none, so it is for those that the user has.
        path = site.environ.get("PATH", "")
        presets[:0] = (agent.preset for agent in AGENTS if shutil.which(agent.program, path=path))
    names = ", ".join(map(printable, sorted(discovery.preset_names(site.environ))))
    sentence = f"Each preset opens what one agent or toolchain needs: {names}."
    choices = textwrap.fill(
        sentence, 100, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False
    )
    unlisted = "ask" if has_agent(presets) else "deny"
    return presets, TEMPLATE.format(choices=choices, presets=json.dumps(presets), unlisted=unlisted).encode()


def next_step(presets: list[str]) -> str:
    runs = [f"`pinfold run -- {agent.program}`" for agent in AGENTS if agent.preset in presets]
    if not runs:
        return """Next: add your agent's preset there, set `unlisted = "ask"`, and `pinfold run -- AGENT`."""
    return f"Next: `pinfold doctor`, then {' or '.join(runs)}."


def claudes_settings(workspace: str) -> SrtFile | None:
    """The project's own, if they have a `sandbox` block that says more than whether it is on."""
    for name in claude.PROJECT_FILES:
        with contextlib.suppress(PinfoldError):
            file = SrtFile(path := os.path.join(workspace, name), read_file(path) or b"")
            if claude.has_sandbox_block(file.data) and json.loads(file.data)["sandbox"].keys() - set(
                claude.SWITCHES
            ):
                return file
    return None


def offer(file: SrtFile, sources: Sources, presets: list[str], plain: bytes) -> tuple[bytes, tuple[str, ...]]:
    """The repository wrote these settings, so they are taken up only after a person has seen their grants."""
    name = os.path.relpath(file.path, sources.site.workspace)
    if not trust.can_ask():
        files = f"rm {POLICY_FILE} && pinfold init --from-srt {name}"
        return plain, (f"{name} has sandbox settings. To start from those, in that folder: {files}",)
    try:
        content, notes = convert(file, sources, presets)
        old, new = (
            discovery.repo_layers(sources.site.workspace, {POLICY_FILE: it}) for it in (plain, content)
        )
        changes = list(widening.widenings(sources, old, new))
    except PinfoldError as error:
        return plain, (f"Claude Code's sandbox settings were left out: {error}",)
    print(f"{name} has sandbox settings." + " With them, the policy:" * bool(changes), file=sys.stderr)
    print("".join(f"  {printable(change)}\n" for change in changes), end="", file=sys.stderr)
    return (content, notes) if trust.confirm("Start from them?") else (plain, ())


def new_workspace(sources: Sources) -> Site:
    site = sources.site
    if POLICY_FILE in sources.files:
        checkout = discovery.nearest_holding(".git", site.cwd)
        if not checkout or within(site.workspace, checkout):
            raise PinfoldError(f"{site.workspace}/{POLICY_FILE} exists. Edit it, or use `pinfold allow`.")
        site = site._replace(workspace=checkout)
    edit.refuse_broad_folder(site)
    return site


def main(arguments: argparse.Namespace) -> int:
    sources = discovery.gather(Options(), os.environ, os.getcwd())
    sources = sources._replace(site=(site := new_workspace(sources)))
    notes: tuple[str, ...] = ()
    if arguments.from_srt is None:
        presets, content = first_policy(site, arguments.preset)
        if file := claudes_settings(site.workspace):
            content, notes = offer(file, sources, presets, content)
    else:
        presets, file = arguments.preset, read_srt_file(arguments.from_srt)
        if claude.has_sandbox_block(file.data):
            presets = first_policy(site, [*presets, "claude-code"])[0]
        content, notes = convert(file, sources, presets)
    # A sandbox.local.toml that lies here already is left out, so that it is not trusted unseen.
    sources = sources._replace(files={POLICY_FILE: content})
    settings, path = settings_as_written(sources), os.path.join(site.workspace, POLICY_FILE)
    with edit.locked(os.environ):
        if os.path.lexists(path):
            raise PinfoldError(f"{path} exists. Edit it, or use `pinfold allow`.")
        trust.record_trust(sources, along_with=[edit.replacement(path, content)])
    repository = git.find_repository(site.workspace)
    for note in (*notes, *(closed_parts(settings, repository) if repository else ())):
        complain(note)
    print(printable(f"Wrote and trusted {path}. Presets: {', '.join(presets) or 'none'}."))
    if sys.platform == "darwin" and arguments.from_srt is None:
        print(f'If your tests start servers, switch on "local-ports" at the end of {POLICY_FILE}.')
    print(next_step(presets), "", *five_lines(settings), sep="\n")
    return 0
