"""Whether a call may have grants of its own. A model may have chosen them, so none lifts a denial."""

import os
from collections.abc import Iterator

from fsguard.rules.verdict import Verdict
from pinfold.api.messages import ExactGrants
from pinfold.errors import EXIT_REFUSED, PinfoldError
from pinfold.policy import queries
from pinfold.policy.options import Options
from pinfold.policy.patterns import quote
from pinfold.policy.settings import Settings


def _verdicts(grants: ExactGrants, settings: Settings) -> Iterator[tuple[str, Verdict]]:
    for host in grants.hosts:
        endpoint, verdict = queries.on_host(settings, host)
        yield endpoint, verdict
        if endpoint.endswith(":443") and not host.endswith(":443"):
            yield queries.on_host(settings, endpoint.removesuffix("443") + "80")
    for path in map(str, grants.read):
        yield queries.on_path(settings, "read", path, "/")
    for path in map(str, grants.write):
        verdict = settings.guard.files.decide("write", os.fsencode(os.path.realpath(path)))
        # A rule such as `.git/hooks/*` closes all that a folder holds, but not the folder.
        inner = settings.guard.files.decide("write", os.fsencode(os.path.realpath(path)) + b"/any")
        yield from ((path, verdict), (path, inner))


def _refusal(target: str, verdict: Verdict) -> PinfoldError:
    why = f"it is denied by `{verdict.rule}` ({verdict.source})" + (verdict.reason and f": {verdict.reason}")
    return PinfoldError(f"{target} cannot be granted to a call, as {why}.", EXIT_REFUSED)


def widened(options: Options, grants: ExactGrants, settings: Settings) -> Options:
    """The options with the grants added. `settings` are those of `options.with_home_open()`."""
    if settings.approval.policy == "never":
        why = settings.forbidden.get("questions", 'approval.policy is "never"')
        raise PinfoldError(f"a call cannot have grants of its own, as {why}.", EXIT_REFUSED)
    if settings.after_secret_read.action != "allow":
        raise PinfoldError(
            "a call cannot have grants of its own, as it would escape network.after_secret_read "
            f"({settings.after_secret_read.source}).",
            EXIT_REFUSED,
        )
    for target, verdict in _verdicts(grants, settings):
        if verdict.action == "deny" and verdict.cause != "unlisted":
            raise _refusal(target, verdict)
    return options._replace(
        allow_hosts=(*options.allow_hosts, *grants.hosts),
        allow_reads=(*options.allow_reads, *(quote(str(path)) for path in grants.read)),
        allow_writes=(*options.allow_writes, *(quote(str(path)) for path in grants.write)),
    )


def refuse_if_idle(grants: ExactGrants, settings: Settings) -> None:
    """A grant lapses if it leads through a link that the sandbox could have made."""
    for target, verdict in _verdicts(grants, settings):
        if verdict.action == "deny":
            raise _refusal(target, verdict)
