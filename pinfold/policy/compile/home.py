"""Compiles what the layers say of the tree's `~`: its rules, what shows in it, and what is copied into it."""

import contextlib
import glob
import os
import sys
from collections.abc import Iterator, Mapping, Sequence

from fsguard.rules import globs
from fsguard.rules.paths import FilePolicy, Kind, PathRule
from fsguard.rules.policy import Link, Policy, PrivateHome
from pinfold import places
from pinfold.errors import PinfoldError
from pinfold.policy.compile import agents, implied
from pinfold.policy.compile.environment import child_environment, masked_variables, offered
from pinfold.policy.compile.filesystem import DENIALS, PathCompiler, rule_text
from pinfold.policy.layers import Layer
from pinfold.policy.patterns import PatternResolver, Resolution, UnsetVariable, literal
from pinfold.policy.settings import HomePlan, SettingsCopy
from pinfold.policy.site import Site, within

_NOT_A_DOT_NAME = "in the private home only names that start with a dot can be made"
# A Mac's tools keep in ~/Library what others keep under dot-names.
OWN_NAMES = ("Library",) if sys.platform == "darwin" else ()

# Files that may have credentials, with their formats. Each path starts above a folder on PATH.
_IN_INSTALLATIONS = (
    *((".env", "dotenv"), ("bin/.env", "dotenv"), ("pip.conf", "ini"), (".condarc", "yaml")),
    *(("conda-meta/state", "json"), ("etc/conda/activate.d/env_vars.sh", "shell")),
)


def inner_path(site: Site, layer: Layer, text: str) -> bytes | None:
    """The pattern, relative to the private home, at which a tool in there looks for what this entry names."""
    try:
        pattern = PatternResolver(site.default_variables).expand(text, layer.base)
    except UnsetVariable:
        return None
    home = literal(site.home) + b"/"
    return pattern.removeprefix(home).rstrip(b"/") or None if pattern.startswith(home) else None


def own_rules(site: Site, layers: Sequence[Layer]) -> list[PathRule]:
    """Close the real home under all its names, and say what cannot be made in the private one.

    The baseline's `filesystem` lists guard the user's own files, and stop at the private home. A denial that
    a person wrote applies in both.
    """

    def built_in(kind: Kind, pattern: bytes, text: str, reason: str) -> PathRule:
        return PathRule(kind, pattern, text, "built-in", reason, True, origin="implied")

    folder = literal(site.private_home)
    rules = [
        built_in("unlisted", literal(site.home), "your home folder", "closed but for what is listed"),
        built_in("deny_write", folder + b"/[!.]*", "the private home", _NOT_A_DOT_NAME),
        *(built_in("write", folder + b"/" + literal(name), "the private home", "") for name in OWN_NAMES),
    ]
    for layer in layers:
        keys: dict[str, Kind] = {"home.deny_write": "deny_write"}
        if not layer.builtin:
            keys |= {"filesystem.deny_read": "deny_read", "filesystem.deny_write": "deny_write"}
        for key, kind in keys.items():
            for entry in layer.entries(key):
                if (
                    not entry.details
                    and (inner := inner_path(site, layer, entry.match))
                    and b"/../" not in inner
                ):
                    text, pattern = rule_text(kind, entry), folder + b"/" + inner
                    said = (text, layer.source, entry.reason, layer.builtin)
                    rules.append(PathRule(kind, pattern, *said, origin=layer.kind))
    return rules


def links(
    site: Site,
    layers: Sequence[Layer],
    paths: PathCompiler,
    files: FilePolicy,
    routes: Sequence[Resolution],
    is_private: bool,
) -> tuple[Link, ...]:
    """The symbolic links by which the tree reaches what is opened, though they lie in closed folders."""
    found: dict[bytes, bytes] = {}
    private = os.fsencode(site.home) + b"/."

    def is_open(path: bytes) -> bool:
        return files.decide("read", path).action != "deny"

    for route in routes:
        for link, spelled in zip(route.links, route.aliases, strict=True):
            target = globs.base(route.target)[0]
            if not (is_private and link.startswith(private)) or is_open(os.path.realpath(link)):
                with contextlib.suppress(OSError):
                    found[link] = os.readlink(link)
            elif is_open(target):
                # Where ~/.cache is a link to another disk, the tree's own must still be a private folder.
                found[globs.base(spelled)[0]] = target
    if is_private:
        found |= {
            link: path for link, path in _relocations(site, layers, paths) if is_open(os.path.realpath(path))
        }
    return tuple(Link(*it) for it in found.items() if not any(it[0].startswith(up + b"/") for up in found))


def _relocations(site: Site, layers: Sequence[Layer], paths: PathCompiler) -> Iterator[Link]:
    """A link from a tool's usual folder to where a variable such as XDG_CACHE_HOME has moved it."""
    for layer in layers:
        for key in ("home.tools", "filesystem.read", "filesystem.write"):
            for entry in (it for it in layer.entries(key) if "$" in it.match):
                if not (found := paths.existing(layer, key, entry.match)):
                    continue
                if not (inner := inner_path(site, layer, entry.match)):
                    continue
                usual = globs.base(literal(site.home) + b"/" + inner)[0]
                depth = len(globs.parse(b"/" + inner)) - len(usual[len(site.home) :].split(b"/")[1:])
                for path in map(os.fsencode, found):
                    link = b"/".join([usual, *(path.split(b"/")[-depth:] if depth else ())])
                    if link != path and os.path.realpath(link) != os.path.realpath(path):
                        yield Link(link, path)


def private_home(site: Site, guard: Policy) -> PrivateHome:
    """What is opened stays the host's. So does what is hidden, where a person would miss the refusal."""
    real, folder = os.fsencode(site.home), os.fsencode(site.private_home)
    shown = {socket.path for socket in guard.sockets}
    for rule in guard.files.rules:
        if rule.kind in ("deny_write", "unlisted") or not rule.pattern.startswith(literal(site.home) + b"/"):
            continue
        path, is_whole = globs.base(rule.pattern)
        if rule.kind not in DENIALS:
            shown.add(path)
        elif is_whole and rule.builtin:
            # A folder that a variable can move is a tool's own, and the tool gets a private one.
            is_missed = os.path.dirname(path) == real and "$" not in rule.text and os.path.isdir(path)
            shown |= {path} if is_missed else set()
        elif is_whole and os.path.exists(path):
            shown.add(path)
    inside = (it for it in shown if it != real and globs.within(it, real) and not globs.within(it, folder))
    return PrivateHome(real, folder, tuple(sorted(inside)))


def is_written(files: FilePolicy, path: str) -> bool:
    """Whether a person's own rule opens this very file, or keeps it from being read."""
    verdict = files.decide("read", os.fsencode(path))
    if verdict.action == "allow" and verdict == files.decide("read", os.fsencode(os.path.dirname(path))):
        return False
    return any(
        it.text == verdict.rule and it.source == verdict.source and not it.builtin for it in files.rules
    )


def npm_settings(environment: Mapping[str, str]) -> str:
    """npm's global settings file, if any. npm looks for it under its prefix, which the baseline moves."""
    node = next(filter(os.path.isfile, (f"{it}/node" for it in implied.search_path(environment))), "")
    path = os.path.dirname(os.path.dirname(os.path.realpath(node))) + "/etc/npmrc"
    return path if node and os.path.isfile(path) else ""


def environment(site: Site, layers: Sequence[Layer], files: FilePolicy, is_private: bool) -> dict[str, str]:
    """The command's variables. Whoever has made a folder of programs writable means installs to go there."""
    programs = (f"{site.home}/.local/bin", *implied.search_path(site.environ))
    verdicts = (files.decide("write", os.fsencode(f"{folder}/program")) for folder in programs)
    if is_shared := any(it.action == "allow" and it.cause == "rule" for it in verdicts):
        layers = [
            it._replace(values={**it.values, "home.set": ()}) if it.kind == "baseline" else it
            for it in layers
        ]
    variables = child_environment(layers, site.environ, site.cache, is_private)
    for folder in implied.linked_cwd(site):
        variables = offered(layers, {"PWD": folder}) | variables
    if not is_private:
        variables |= agents.folder_variables(site, layers)
    # A Mac's Python lays its user base out otherwise, and would lose sight of the user's own packages.
    if is_private and sys.platform == "linux" and not is_shared:
        variables.setdefault("PYTHONUSERBASE", f"{site.cache}/{os.path.dirname(implied.OWN_PROGRAMS)}")
    if is_private and "PATH" in variables:
        variables["PATH"] += f":{site.cache}/{implied.OWN_PROGRAMS}"
        if npmrc := npm_settings(variables):
            variables.setdefault("npm_config_globalconfig", npmrc)
    return variables


def _copies(site: Site, layers: Sequence[Layer], paths: PathCompiler) -> Iterator[SettingsCopy]:
    """Each file of `home.copies` that exists. One with no usual place in the home has an empty `inner`."""
    key = "home.copies"
    for layer in layers:
        for entry in layer.entries(key):
            if not (kind := entry.detail("format")):
                raise PinfoldError(f'{layer.source}: {key}: `{entry.match}` needs a `format`, such as "toml"')
            found, first = paths.existing(layer, key, entry.match), entry.detail("first") or ""
            sources = [it for it in found if not paths.is_planted(it)]
            if not (sources or first):
                continue
            inner, is_whole = globs.base(b"/" + (inner_path(site, layer, entry.match) or b""))
            name = os.fsdecode(inner[1:]) if is_whole else ""
            for source in sources or [""]:
                real = source and os.path.realpath(source)
                yield SettingsCopy(real, name, kind, entry.detail("secrets") or (), first, source)


def _in_installations(site: Site, paths: PathCompiler) -> Iterator[SettingsCopy]:
    """Those of `_IN_INSTALLATIONS` that exist in the home, in each of conda's environments too."""
    for prefix in dict.fromkeys(map(os.path.dirname, implied.search_path(site.environ))):
        if not prefix.startswith((site.home, site.environ["HOME"])):
            continue
        for folder in (prefix, *glob.glob(f"{glob.escape(prefix)}/envs/*")):
            for name, kind in _IN_INSTALLATIONS:
                if os.path.isfile(path := f"{folder}/{name}") and not paths.is_planted(path):
                    yield SettingsCopy(os.path.realpath(path), "", kind)


def plan(
    survey: implied.Survey,
    layers: Sequence[Layer],
    paths: PathCompiler,
    guard: Policy,
    environment: Mapping[str, str],
) -> HomePlan:
    """What a launch must do about the tree's `~`: the files to copy or mask, the caches and agents' files."""
    site, files = survey.site, guard.files
    root = implied.project_root(site, survey.repository) if site.grants_workspace else ""
    base = HomePlan(site.home, site.private_home, bool(guard.home), dotenv_root=root)
    base = base._replace(dotenv_record=places.dotenv_record(site.environ, site.workspace))
    base = base._replace(agent_files=agents.agent_files(site, layers, base.is_private), start=site.cwd)
    base = base._replace(instructions=agents.instructions(layers))
    if not guard.home:
        return base
    copies, in_place = {}, []
    taken = (*guard.home.shown, *(link.path for link in guard.links))
    npmrc = npm_settings(environment)
    found = (*_copies(site, layers, paths), *_in_installations(site, paths))
    for copy in (*found, *([SettingsCopy(npmrc, "", "npmrc")] if npmrc else ())):
        if copy.source and is_written(files, copy.source):
            continue
        verdict = files.decide("read", os.fsencode(copy.source or "/"))
        # A toolchain may have a settings file inside it. What a person has opened stays as it is.
        if (
            copy.source
            and verdict.action == "allow"
            and verdict.cause == "built-in"
            and copy.format != "plain"
        ):
            in_place += [] if within(copy.source, root) else [copy]
        place = os.fsencode(f"{site.home}/{copy.inner}")
        if copy.inner.startswith((".", *OWN_NAMES)) and not any(globs.within(place, it) for it in taken):
            copies[copy.inner] = copy
    caches = (it for layer in layers for it in layer.entries("home.caches") if it.detail("moves_to"))
    return base._replace(
        copies=tuple(copies.values()),
        caches=tuple((it.detail("folder") or "", it.detail("moves_to").removeprefix("~/")) for it in caches),
        variables=masked_variables(layers, site.environ, environment),
        masked_in_place=tuple({copy.source: copy for copy in in_place}.values()),
    )
