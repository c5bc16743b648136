"""Compiles a stack of layers into the settings of a run. Trust is not its concern."""

import os
from collections.abc import Iterator, Sequence
from functools import partial

from fsguard.rules import globs
from fsguard.rules.commands import CommandPolicy, CommandRule, parse_command_rule
from fsguard.rules.paths import FilePolicy
from fsguard.rules.policy import Policy, SocketRule
from fsguard.rules.verdict import Action
from pinfold import places
from pinfold.policy import discovery
from pinfold.policy.compile import home, implied, managed, network
from pinfold.policy.compile.environment import child_environment, offered
from pinfold.policy.compile.filesystem import PathCompiler
from pinfold.policy.keys import Entry
from pinfold.policy.layers import Layer, compile_entries, matches, setting, vetoes, without_answered
from pinfold.policy.limits import smallest
from pinfold.policy.patterns import PatternResolver, Resolution
from pinfold.policy.settings import RegistrySources, Settings
from pinfold.policy.site import Site


def command_rule(paths: PathCompiler, action: Action, layer: Layer, entry: Entry) -> CommandRule | None:
    """Compile one entry of `commands.*`. None if its `path` has lapsed."""
    key, conditions = f"commands.{action}", dict(entry.details)
    if place := conditions.get("path"):
        route = paths.grant(layer, key, place) if action == "allow" else paths.route(layer, key, place, False)
        if route is None:
            return None
        conditions["path"] = route.target
    try:
        return parse_command_rule(
            action, entry.match, layer.source, entry.reason, layer.builtin, **conditions
        )._replace(origin=layer.kind)
    except ValueError as error:
        raise ValueError(f"`{entry.match}`: {error}") from None


def answers(grant: CommandRule, question: CommandRule) -> bool:
    """Whether a saved grant names the same command as a question, and so replaces it."""
    conditions = ("program", "options", "operands", "path", "facts")
    is_same = all(getattr(grant, name) == getattr(question, name) for name in conditions)
    return (grant.action, question.action) == ("allow", "ask") and is_same


def command_policy(layers: Sequence[Layer], paths: PathCompiler) -> CommandPolicy:
    rules = [
        (layer, rule)
        for action in network.ACTIONS
        for layer, rule in compile_entries(layers, f"commands.{action}", partial(command_rule, paths, action))
        if rule
    ]
    rules = without_answered(rules, answers)
    return CommandPolicy([rule for _, rule in rules], vetoes(rules, lambda rule: rule.action == "deny"))


def socket_routes(layers: Sequence[Layer], paths: PathCompiler) -> Iterator[tuple[SocketRule, Resolution]]:
    """Each listed unix socket, with the links that lead to it."""

    def build(layer: Layer, entry: Entry) -> tuple[SocketRule, Resolution] | None:
        if (route := paths.grant(layer, "network.sockets", entry.match)) is None:
            return None
        path, is_whole = globs.base(route.target)
        if not is_whole:
            raise ValueError(f"`{entry.match}`: a socket is listed by its path, without wildcards")
        return SocketRule(path, entry.match, layer.source), route

    return (found for _, found in compile_entries(layers, "network.sockets", build) if found)


def routine_targets(layers: Sequence[Layer], paths: PathCompiler) -> frozenset[str]:
    """The hosts and real paths of `audit.routine`."""

    def target(layer: Layer, entry: Entry) -> str | None:
        if entry.detail("by"):
            return None
        if "/" not in entry.match:
            return entry.match.lower()
        route = paths.route(layer, "audit.routine", entry.match, grants=True)
        if route and not globs.base(route.target)[1]:
            raise ValueError(f"`{entry.match}`: a routine path is written without wildcards")
        return os.fsdecode(globs.base(route.target)[0]) if route else None

    return frozenset(found for _, found in compile_entries(layers, "audit.routine", target) if found)


def registry_sources(
    site: Site, layers: Sequence[Layer], paths: PathCompiler, files: FilePolicy, environment: dict[str, str]
) -> RegistrySources:
    if not (matches(layers, "registries.settings") or matches(layers, "registries.install_only")):
        return RegistrySources()
    from pinfold.policy.compile import registries

    return registries.sources(site, layers, paths, files, environment)


def build_settings(site: Site, layers: Sequence[Layer]) -> Settings:
    """Compile the layers, which start with the baseline and end with the managed policy."""
    managed.refuse_misplaced_keys(layers, discovery.user_folder(site.environ))
    managed.refuse_forbidden_keys(layers)
    resolver = PatternResolver(site.variables)
    survey = implied.survey(site, layers, child_environment(layers, site.environ, site.cache), resolver)
    paths = PathCompiler([*layers, *network.hiding_layers(layers)], survey, resolver)
    sockets = dict(socket_routes(layers, paths))
    routes, is_private = list(sockets.values()), not paths.opens_home
    files = paths.policy(routes, home.own_rules(site, layers) if is_private else ())
    environment = home.environment(site, layers, files, is_private)
    guard = Policy(
        files,
        command_policy(layers, paths),
        tuple(sockets),
        setting(layers, "audit.reads")[0],
        links=home.links(site, layers, paths, files, paths.open_routes(routes), is_private),
    )
    if is_private:
        guard = guard._replace(home=home.private_home(site, guard))
    settings = Settings(
        workspace=site.workspace,
        hosts=network.host_policy(layers),
        guard=guard,
        environment=environment,
        withheld=tuple(offered(layers, site.environ).keys() - environment.keys()),
        expose=network.exposed_ports(layers),
        approval=managed.approval(layers),
        after_secret_read=network.after_secret_read(layers),
        notes=tuple(dict.fromkeys([*managed.overruled(layers), *paths.notes, *survey.notes])),
        cache=site.cache,
        links_record=places.links_record(site.environ, site.workspace),
        presets=matches(layers, "presets"),
        routine=routine_targets(layers, paths),
        proxy=network.proxy_settings(layers, paths, site.environ),
        home=home.plan(survey, layers, paths, guard, environment),
        registries=registry_sources(site, layers, paths, files, environment),
        probes=tuple(
            (it.match.lower(), by)
            for each in layers
            for it in each.entries("audit.routine")
            if (by := it.detail("by"))
        ),
        asks_unlisted=setting(layers, "network.unlisted")[0] == managed.approval(layers).policy == "ask",
        notifies=setting(layers, "approval.notify")[0],
        snapshot=setting(layers, "snapshot.enabled")[0],
        snapshot_include=matches(layers, "snapshot.include"),
        limits=smallest(layers),
        collectors=matches(layers, "audit.otlp"),
        macos_allow=frozenset(matches(layers, "macos.allow")),
        macos_preferences=frozenset(matches(layers, "macos.preferences")),
        accepted_losses=frozenset(matches(layers, "wall.accept")),
        forbidden=managed.forbidden(layers),
        lapsed=paths.lapsed,
        is_srt=not site.grants_workspace,
        unasked=network.unasked_requests(layers),
    )
    if any(key in layer.values for layer in layers for key in ("git.push", "git.remotes", "managed.push")):
        from pinfold.policy.compile import pushes

        settings = settings._replace(pushes=pushes.push_policy(layers), remotes=pushes.remotes(layers))
    own_keys = ("accounts.allow_any", "env.pass", "env.set")  # These count at a forge too.
    if any(
        it.entries("accounts.providers") or (not it.builtin and any(map(it.entries, own_keys)))
        for it in layers
    ):
        from pinfold.policy.compile.providers import agent_accounts

        agents = agent_accounts(site, layers, [it.variable for it in settings.proxy.secrets])
        settings = settings._replace(proxy=settings.proxy._replace(agents=agents))
    managed.refuse_detours(settings, layers)
    return settings
