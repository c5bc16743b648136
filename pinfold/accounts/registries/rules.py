"""From the registries that settings name to what the proxy enforces. Nothing here touches a file."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from egress.rules.accounts import Account
from egress.rules.hosts import LOCALHOST, HostPolicy, HostRule, parse_rule
from egress.rules.names import join_host_port
from egress.rules.requests import RequestTable
from pinfold.accounts.opening import is_listed, is_usable, rule
from pinfold.accounts.registries.findings import Findings, Registry
from pinfold.policy.settings import RegistrySources

NPM_TOOLS = ("bun", "npm", "pnpm", "yarn", "yarn1")
NETRC_TOOLS = ("go", "pip", "poetry", "uv")
AUDITS = ("advisories/bulk", "audits", "audits/quick")
# npm's list of tokens, and where Artifactory gives out the caller's credential in another form.
KEY_GIVERS = ("/**/-/npm/v1/tokens/**", "/**/api/npm/auth", "/**/api/npm/*/auth/*", "/**/api/security/**")
INSTALLING = "publishing is refused. A table that allows it must list `GET /**` as well"


class RegistryPlan(NamedTuple):
    """What the proxy enforces for the registries.

    `hosts` are those with a registry, all inspected, and `allow` those of them that the settings open.
    """

    hosts: tuple[HostRule, ...]
    allow: tuple[HostRule, ...]
    tables: tuple[RequestTable, ...]
    accounts: dict[Account, str]

    def __repr__(self) -> str:
        return "Plan(...)"


def source_of(registry: Registry) -> str:
    return f"your {registry.tool} settings"


def prefixes(registry: Registry) -> list[str]:
    """The paths that hold a registry: its own first, and then where its kind of server keeps the files."""
    own = re.sub(r"/(\+?simple|index)\Z", "", registry.path.rstrip("/"))
    if gitlab := re.fullmatch(r"(.*/api/v4)/(?:.*/)?packages/(\w+).*", own):
        return [own, *(f"{gitlab[1]}{it}/packages/{gitlab[2]}" for it in ("", "/projects/*", "/groups/*/-"))]
    if re.fullmatch(r"pkgs\.dev\.azure\.com|[\w-]+\.pkgs\.visualstudio\.com", registry.host):
        return [own, "/".join(own.split("/")[: 1 + registry.host.endswith("azure.com")])]
    return [own]


def own_path(registry: Registry) -> list[str]:
    return prefixes(registry)[:1]


def other_paths(registry: Registry) -> list[str]:
    return prefixes(registry)[1:]


def scope_paths(registry: Registry) -> list[str]:
    """GitHub has a scope's files beneath /download."""
    starts = (path + step for path in prefixes(registry) for step in ("", "/download"))
    return [f"{it}/@{registry.scope}" for it in starts if registry.scope]


def placed(registry: Registry, named: Sequence[Registry]) -> Iterator[Registry]:
    """Gives npm's `//host/path` a scheme: `http` only if a setting says so, or on localhost.

    A forge's or Artifactory's token opens much more than packages, so it is kept to the registries there.
    """
    if registry.scheme:
        yield registry
        return
    ports = (registry.port, 80) if registry.port == 443 else (registry.port,)
    near = [it for it in named if it.scheme and it.host == registry.host and it.port in ports]
    origins = {(it.scheme, it.port): None for it in near}
    beneath = [it.path for it in near if it.path.startswith(registry.path) and "/api/" in it.path]
    if registry.host == "gitlab.com" and "/packages/" not in registry.path:
        beneath.append("/api/v4/packages/npm")
    for scheme, port in origins or [("http" if registry.host in LOCALHOST else "https", registry.port)]:
        for path in beneath or [registry.path]:
            yield registry._replace(scheme=scheme, port=port, path=path)


def tables(host: HostRule, closed: Iterable[str], audited: Iterable[str]) -> Iterator[RequestTable]:
    """Only downloads pass beneath the `closed` paths, and `npm audit` beneath the `audited` ones."""
    source, rules = host.source, []
    for path in dict.fromkeys(closed):
        rules.append(rule("deny", "*", f"{path}/**", source, "installing only", INSTALLING))
        rules.append(rule("allow", "GET", f"{path}/**", source, "installing"))
    for path in dict.fromkeys(audited):
        rules += [rule("allow", "POST", f"{path}/-/npm/v1/security/{it}", source, "audit") for it in AUDITS]
    yield RequestTable(host, tuple(rules), complete=False, fallback=True)
    hidden = (rule("deny", "GET", it, source, f"GET {it}", "it gives out credentials") for it in KEY_GIVERS)
    yield RequestTable(host, tuple(hidden), complete=False)


def plan(found: Findings, sources: RegistrySources, policy: HostPolicy) -> RegistryPlan:
    """The hosts, request rules and accounts for the registries that were found.

    Of two credentials for one path, the later wins. A scope's comes last for other packages.
    """
    named, netrc, public = found.registries, found.netrc, sources.install_only
    by_origin: dict[tuple[str, int], list[Registry]] = {}
    for registry in (each for it in named for each in placed(it, named) if is_usable(each.host, each.path)):
        if registry.tool in NETRC_TOOLS and not registry.value and registry.host in netrc:
            by_origin.setdefault(registry[2:4], []).insert(0, registry._replace(value=netrc[registry.host]))
        by_origin.setdefault(registry[2:4], []).append(registry)
    hosts, allow, made = list(public), [], [it for host in public for it in tables(host, [""], [""])]
    accounts: dict[Account, str] = {}
    for (name, port), registries in by_origin.items():
        verdict = policy.decide(name, port)
        is_public = verdict.action == "allow" and verdict.source in sources.presets
        if is_public and not any(it.value for it in registries):
            continue  # As pypi.org is, which takes no upload and so keeps its own TLS.
        host = parse_rule(join_host_port(name, port), "allow", source_of(registries[-1]), builtin=True)
        hosts.append(host)
        allow += [] if is_public else [host]
        # What the policy itself allows beside the registry, such as a forge's git, stays as it is.
        closed = [path for it in registries for path in prefixes(it)] if is_listed(verdict) else [""]
        if not any(it.host == name for it in public):
            made += tables(host, closed, (prefixes(it)[0] for it in registries if it.tool in NPM_TOOLS))
        for part in (own_path, other_paths, scope_paths):  # An account that comes first wins a tie.
            for it in sorted(registries, key=lambda it: not it.scope)[::-1]:
                if it.value and (paths := tuple(path or "/" for path in part(it))):
                    account = Account(host.text, (host,), paths=paths, sets=it.header, replaces=True)
                    accounts.setdefault(account._replace(plain=it.scheme == "http"), it.value)
    return RegistryPlan(tuple(hosts), tuple(allow), tuple(made), accounts)
