"""The verdicts that a policy says it gives, and whether it does."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fsguard.rules import globs
from fsguard.rules.verdict import Action, Verdict
from pinfold.errors import PinfoldError
from pinfold.policy import discovery
from pinfold.policy.layers import Layer
from pinfold.policy.patterns import PatternResolver
from pinfold.policy.queries import verdict_on
from pinfold.policy.settings import Settings
from pinfold.policy.site import Site

PACK = os.path.join(discovery.SHIPPED, "expectations.toml")

VerdictOn = Callable[[Settings, str, Sequence[str], str], tuple[str, Verdict]]


class Expectation(NamedTuple):
    """One target of an `[[expect]]` table, with the verdict that it should get.

    `kind` is "host", "read", "write" or "exec". `target` is as it was written.
    """

    kind: str
    target: str
    verdict: Action
    reason: str
    source: str


class ExpectationResult(NamedTuple):
    """The verdict that an expectation's target got. `target` is as it was understood."""

    expectation: Expectation
    target: str
    verdict: Verdict
    is_met: bool


def stated(layers: Sequence[Layer]) -> list[Expectation]:
    return [
        Expectation(entry.detail("kind"), entry.match, entry.detail("verdict"), entry.reason, layer.source)
        for layer in layers
        for entry in layer.entries("expect")
    ]


def baseline_pack() -> list[Expectation]:
    return stated([discovery.named_layer(PACK, "/")._replace(source="the baseline's pack")])


def path_of(expectation: Expectation, site: Site) -> str:
    """The real path that an expectation names. Raises ValueError."""
    route = PatternResolver(site.variables).resolve(expectation.target, site.workspace)
    path, is_whole = globs.base(route.target)
    if not is_whole:
        raise ValueError("name one path that the pattern would match, without wildcards")
    return os.fsdecode(path)


def outcome(expectation: Expectation, settings: Settings, site: Site, judge: VerdictOn) -> ExpectationResult:
    try:
        text = path_of(expectation, site) if expectation.kind in ("read", "write") else expectation.target
        target, verdict = judge(settings, expectation.kind, [text], site.workspace)
    except (ValueError, PinfoldError) as error:
        raise PinfoldError(f"{expectation.source}: expect: `{expectation.target}`: {error}") from None
    return ExpectationResult(expectation, target, verdict, verdict.action == expectation.verdict)


def outcomes(
    expectations: Iterable[Expectation], settings: Settings, site: Site, judge: VerdictOn = verdict_on
) -> list[ExpectationResult]:
    return [outcome(expectation, settings, site, judge) for expectation in expectations]
