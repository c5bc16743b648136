"""Names, at the launch, the hosts at which requests are judged as a forge's. It runs no program."""

import os
import re
from collections.abc import Iterable

from egress.inspect.secrets import stand_in
from egress.rules.accounts import Account
from egress.rules.hosts import RuleIndex, parse_rule
from egress.rules.names import join_host_port, normalise
from pinfold.accounts.supply import Gathered, LaunchFacts, fixed, guarded
from pinfold.home.copies import LARGEST_COPY
from pinfold.hostile import read_real
from pinfold.policy.git_urls import parse_url
from pinfold.policy.settings import Settings

GITHUB, GITHUB_API = "github.com", "api.github.com"
TOKEN_VARIABLES = ("GH_TOKEN", "GITHUB_TOKEN")
# Where a forge has its API or its LFS objects, if not at its own host.
OTHER_HOSTS = {GITHUB: ("lfs.github.com",), "bitbucket.org": ("api.bitbucket.org", "api.media.atlassian.com")}


def guards_github(settings: Settings) -> bool:
    """Not if the policy hands over a token itself, which its own `[[http]]` rules then govern."""
    is_passed = any(map(settings.environment.get, TOKEN_VARIABLES))
    is_secret = any(RuleIndex(it.hosts).allows(GITHUB_API, 443) for it in settings.proxy.secrets)
    return "github" in settings.presets and not (is_passed or is_secret)


def has_sign_in(launch: LaunchFacts) -> bool:
    environ = launch.environ
    config = environ.get("XDG_CONFIG_HOME") or f"{environ.get('HOME')}/.config"
    folder = environ.get("GH_CONFIG_DIR") or f"{config}/gh"
    return any(map(environ.get, TOKEN_VARIABLES)) or os.path.exists(f"{folder}/hosts.yml")


def forge_hosts(settings: Settings, urls: list[str]) -> Iterable[str]:
    """Those of the remotes, and those to which the user's `insteadOf` may lead, unless they are denied.

    One that is merely unlisted may be allowed during the run, when it would be too late to inspect it.
    Under a preset that costs little, since most such runs have a CA anyway.
    """
    for copy in settings.home.copies if urls else ():
        if copy.format == "git-config":
            content = os.fsdecode(read_real(copy.source, LARGEST_COPY) or b"")
            urls = urls + [f"{it}/" for it in re.findall(r'(?i)\[url "(https?://[^"]+)"', content)]
    for url in filter(None, map(parse_url, urls)):
        try:
            host = normalise(url.host)
        except ValueError:
            continue
        port = url.port if url.port and url.scheme != "ssh" else 80 if url.scheme == "http" else 443
        verdict = settings.hosts.decide(host, port)
        if verdict.action != "deny" or (verdict.cause == "unlisted" and settings.presets and "." in host):
            yield host if port in (80, 443) and ":" not in host else join_host_port(host, port)


def gather(launch: LaunchFacts, urls: list[str]) -> Gathered:
    """`urls` are the remotes as written. The accounts have no value: each remote gets its own later."""
    hosts, variables = list(forge_hosts(launch.settings, urls)), {}
    if guards_github(launch.settings):
        hosts += [GITHUB, GITHUB_API]
        if (
            has_sign_in(launch)
            and "GH_TOKEN" not in launch.settings.environment
            and "gh" not in launch.settings.forbidden
        ):
            variables["GH_TOKEN"] = stand_in("gh", launch.salt, "gho_")
    others = [f"https://{it}/" for host in hosts for it in OTHER_HOSTS.get(host, ())]
    hosts += forge_hosts(launch.settings, others) if others else ()
    rules = tuple(parse_rule(host, "allow", "the repository's remotes") for host in dict.fromkeys(hosts))
    plan, account = launch.settings.proxy.agents, Account("the forge", rules, plain=True, forge=True)
    known = (*variables.values(), *(launch.settings.environment.get(it, "").strip() for it in plan.passed))
    guard = account._replace(hosts=guarded(rules, plan.allow_any), exclusive=True, required=True, known=known)
    return Gathered(tuple((it, fixed("")) for it in (account, guard) if it.hosts), variables)
