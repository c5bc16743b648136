"""Path rules that follow from the machine and the workspace, and so cannot be data in the baseline."""

import os
import site as python_site
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import all_suffixes
from typing import NamedTuple

from pinfold import places
from pinfold.imports import PACKAGES
from pinfold.policy import discovery
from pinfold.policy.compile import git
from pinfold.policy.compile.toolchains import Toolchains
from pinfold.policy.keys import Entry
from pinfold.policy.layers import Layer, Owner, matches
from pinfold.policy.patterns import PatternResolver, quote
from pinfold.policy.site import Site, within

# Python looks for these at every start, before pinfold can narrow its imports.
START_UP_MODULES = tuple(
    name + suffix for name in ("sitecustomize", "usercustomize") for suffix in ("", *all_suffixes())
)
SYSTEM_PROGRAMS = (
    *("/bin", "/lib", "/lib32", "/lib64", "/libx32", "/sbin", "/usr", "/opt", "/snap", "/gnu/store"),
    *("/nix/store", "/nix/var/nix/profiles", "/run/current-system", "/run/opengl-driver", "/run/wrappers"),
    *("/home/linuxbrew/.linuxbrew", "/var/lib/snapd/snap", "/Applications", "/Library", "/System"),
)
SYSTEM_DATA = (
    *("/dev", "/etc", "/etc/localtime", "/etc/resolv.conf", "/proc", "/sys"),
    *("/var/cache/fontconfig", "/var/lib/ca-certificates", "/var/lib/dpkg", "/var/lib/rpm"),
)
# Where `npm install -g` and its like put programs, in the package cache.
OWN_PROGRAMS = "tools/bin"
_OWN_POLICY = "the sandbox cannot change its own policy"


class Survey(NamedTuple):
    """All that the compiler of path rules knows of the place where a policy is loaded.

    `granted` opens the workspace and protects git's files and PATH. `core` is judged alone. `named_paths` are
    those that the command's variables name, which must stay visible if they lie in a private folder, as must
    the workspace and the home. `environment` is the command's, as far as it names toolchains.
    """

    site: Site
    environment: Mapping[str, str]
    repository: git.Repository | None
    granted: Layer
    core: Layer
    named_paths: list[str]
    notes: list[str]


def survey(
    site: Site, layers: Sequence[Layer], environment: Mapping[str, str], resolver: PatternResolver
) -> Survey:
    """Look at the machine once. The first of `layers` is the baseline, and `environment` is the command's."""
    code, repository = imported_code(site, resolver), git.find_repository(site.workspace)
    return Survey(
        site,
        environment,
        repository,
        workspace_layer(site, repository, layers[0], resolver),
        core_layer(site, layers, code),
        [*variable_paths(environment), *filter(os.path.exists, search_path(environment)), *linked_cwd(site)],
        code_notes(site, code) + search_path_notes(site),
    )


def named(paths: Iterable[str], reason: str) -> list[Entry]:
    return [Entry(quote(path), reason) for path in dict.fromkeys(paths)]


def implied_layer(owner: Owner, **kinds: Sequence[Entry]) -> Layer:
    values = {f"filesystem.{kind}": tuple(entries) for kind, entries in kinds.items()}
    return Layer("built-in", owner, "/", values, "implied")


def is_broad(folder: str, site: Site) -> bool:
    """Whether the folder is HOME or lies above it."""
    return within(site.home, os.path.realpath(folder))


def search_path(environ: Mapping[str, str]) -> list[str]:
    return [os.path.normpath(folder) for folder in environ.get("PATH", "").split(":") if folder[:1] == "/"]


def variable_paths(environment: Mapping[str, str]) -> list[str]:
    return [value for value in environment.values() if value[:1] == "/" and os.path.exists(value)]


def linked_cwd(site: Site) -> list[str]:
    """The shell's name for the current folder, if it leads through a link. Build tools record that name."""
    named = site.environ.get("PWD", site.cwd)
    return [named] if named != site.cwd and named[:1] == "/" and os.path.realpath(named) == site.cwd else []


def own_folders(site: Site) -> list[Entry]:
    return [
        *named([site.cache], "this workspace's package caches"),
        *named([site.private_home], "this workspace's private home"),
    ]


def project_root(site: Site, repository: git.Repository | None) -> str:
    """The checkout that the workspace is a part of. One that keeps the home's dotfiles is no project."""
    return repository.checkout if repository and not is_broad(repository.checkout, site) else site.workspace


def workspace_layer(
    site: Site, repository: git.Repository | None, baseline: Layer, resolver: PatternResolver
) -> Layer:
    """Opens the workspace and its cache, and protects git's files and the folders on PATH.

    It counts as the user's own, so that a user who hides HOME can still work in a repository there.
    """
    root = project_root(site, repository)
    git_reads, git_writes = git.grants(root, repository) if site.grants_workspace else ([], [])
    if root != site.workspace:  # The repository around a workspace is only read.
        git_reads, git_writes = git_reads or git_writes, []
    is_granted = site.grants_workspace and not site.workspace_spans_home
    on_path = [
        folder
        for folder in search_path(site.environ)
        if not within(real := resolver.real_path(folder), site.workspace)
        and not within(site.workspace, real)
        and not within(site.home, real)
    ]
    git_files = git.protections(site.workspace, repository, site.home, site.environ, baseline)
    return implied_layer(
        "user",
        read=[Entry(path, "this checkout's git folder") for path in git_reads],
        write=[
            *named([site.workspace] if is_granted else [], "the workspace"),
            *own_folders(site),
            *(Entry(path, "this checkout's git folder") for path in git_writes),
        ],
        deny_write=[*git_files, *named(on_path, "a folder on PATH")],
    )


def system_layer(
    survey: Survey, tools: Iterable[str], resolver: PatternResolver, is_planted: Callable[[str], bool]
) -> Layer:
    """What is opened so that programs work: system folders, toolchains, and the paths of `home.tools`."""
    site, environment = survey.site, survey.environment
    system = [path for path in SYSTEM_PROGRAMS if os.path.isdir(path)]
    tools = [path for path in tools if not is_broad(path, site)]
    is_open = [*map(resolver.real_path, (*system, *tools)), site.workspace, site.cache]
    toolchains = Toolchains(site.home, site.workspace, is_open, resolver.real_path, is_planted)
    toolchains.add_folders(search_path(environment))
    root = project_root(site, survey.repository)
    python = os.path.realpath(sys.executable)
    is_shown = any(within(python, it) for it in (*is_open, *toolchains.paths))
    return implied_layer(
        "baseline",
        run=[
            *named(system, "a system folder"),
            *named(tools, "a toolchain, or what a tool has downloaded"),
            *named(toolchains.paths, "a toolchain on PATH"),
            *named(() if is_shown else own_python(python), "pinfold's own Python, which makes requests"),
        ],
        read=[
            *named(filter(os.path.exists, SYSTEM_DATA), "a system folder"),
            # The gate loads parts of the standard library on first use, through the tree's mounts.
            *named([os.path.dirname(os.__file__)], "pinfold's own Python"),
            *named([root] if root != site.workspace else [], "the repository around the workspace"),
            *named(filter(os.path.exists, git.named_files(site, survey.repository)), "git's config names it"),
            *named(filter(os.path.isfile, variable_paths(environment)), "a passed variable names it"),
        ],
    )


def own_python(program: str) -> list[str]:
    """The interpreter, and the library that most of it may lie in."""
    library = "{}/lib/libpython{}.{}".format(os.path.realpath(sys.base_prefix), *sys.version_info)
    return [program, *filter(os.path.exists, (f"{library}.so.1.0", f"{library}.dylib"))]


def imported_code(site: Site, resolver: PatternResolver) -> dict[str, str]:
    """Where the next pinfold gets its code. Each path has its real one."""
    root = os.path.dirname(os.path.dirname(discovery.SHIPPED))
    paths = [sys.prefix, sys.base_prefix, sys.executable, f"{sys.prefix}/pyvenv.cfg", discovery.SHIPPED]
    paths += [os.path.join(root, package) for package in PACKAGES]
    if python_site.ENABLE_USER_SITE:
        paths.append(python_site.getusersitepackages())
    for folder in map(resolver.real_path, sys.path):
        holds_work = within(folder, site.workspace) and not folder.endswith("-packages")
        if holds_work or within(site.workspace, folder) or within(site.home, folder):
            # `python -m` and PYTHONPATH put folders on the path that the sandbox is there to change.
            paths += [os.path.join(folder, name) for name in (*PACKAGES, *START_UP_MODULES)]
        else:
            paths.append(folder)
    if sys.pycache_prefix:
        paths += [sys.pycache_prefix + os.path.abspath(path) for path in paths]
    return {
        os.path.abspath(path): real
        for path in paths
        if not within(site.workspace, real := resolver.real_path(path)) and not within(site.home, real)
    }


def core_layer(site: Site, layers: Sequence[Layer], code: Iterable[str]) -> Layer:
    """What no policy can reopen: the files that decide what the next run may do, and the record of this."""
    committed = os.path.join(site.workspace, discovery.POLICY_FILE)
    files = [os.path.join(site.workspace, discovery.LOCAL_FILE)]
    # What lands in the committed file still needs trust. A file that --config names needs none.
    is_named = any(layer.is_named and os.path.realpath(layer.source) == committed for layer in layers)
    held = [] if is_named or os.path.islink(committed) else [committed]
    files += [it for it in (committed, *(layer.file for layer in layers)) if it and it not in held]
    files.append(discovery.user_folder(site.environ))
    presets = discovery.preset_folders(site.environ)[0]
    files += filter(
        os.path.islink, [presets, *(f"{presets}/{name}.toml" for name in matches(layers, "presets"))]
    )
    return implied_layer(
        "managed",
        deny_read=[
            *named([places.state_folder(site.environ)], "pinfold's logs and trust records"),
            *named([places.homes_folder(site.environ)], "other workspaces' private homes"),
        ],
        deny_write=[
            *named(files, _OWN_POLICY),
            *(entry._replace(details=(("vet", "held"),)) for entry in named(held, _OWN_POLICY)),
            *named(code, "pinfold's own code"),
            *named([places.cache_folder(site.environ)], "other workspaces' package caches"),
        ],
        write=own_folders(site),
    )


def search_path_notes(site: Site) -> list[str]:
    """A note if PYTHONPATH leads into the workspace."""
    value = site.environ.get("PYTHONPATH", "")
    folders = (os.path.realpath(folder or ".") for folder in value.split(os.pathsep)) if value else ()
    if not any(within(folder, site.workspace) and not folder.endswith("-packages") for folder in folders):
        return []
    return [
        "your PYTHONPATH leads into this workspace, so the sandbox can plant a module that any Python you "
        "start, pinfold included, loads at once. Unset it, and give it to the sandbox with --env or `[env]`."
    ]


def code_notes(site: Site, code: Mapping[str, str]) -> list[str]:
    """A note if pinfold's own code lies in the workspace, where it is read-only."""
    inside = {real for real in code.values() if within(real, site.workspace)}
    tops = [path for path in inside if not any(within(path, other) for other in inside - {path})]
    names = sorted(os.path.relpath(path, site.workspace) for path in tops if os.path.exists(path))
    if not names:
        return []
    return [
        f"pinfold runs from inside this workspace, so these are read-only: {', '.join(names)}. "
        "To change them in the sandbox, install pinfold elsewhere."
    ]
