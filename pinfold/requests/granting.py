"""`pinfold request` inside: asks the user for what `pinfold allow` would add, and applies a yes."""

import os
import shlex

from egress.rules.names import split_host_port
from pinfold.errors import PinfoldError
from pinfold.log.groups import PATH_KINDS, literal_rule, spell
from pinfold.log.record import OUTCOMES, REQUEST, Record
from pinfold.log.redaction import clip
from pinfold.policy import discovery, edit
from pinfold.policy.options import RELOADS
from pinfold.policy.settings import HomePlan
from pinfold.policy.site import within
from pinfold.requests.call import Call, RefusedError
from pinfold.requests.messages import Grant

LONGEST_RULE, LONGEST_REASON = 400, 300


def record_of(request: Grant, home: HomePlan) -> Record:
    """The attempt that the grant would allow. Raises ValueError."""
    kind, target = request.kind, request.target
    record = Record(kind, target, "ask", "not listed", "default", operation=REQUEST, cause="unlisted")
    if kind == "host":
        host, port = split_host_port(target, 443)
        return record._replace(kind="net", target=host, port=port)
    if kind == "exec":
        words = tuple(shlex.split(target)) or ("",)
        return record._replace(target=words[0], arguments=words)
    if kind in PATH_KINDS:
        if within(target := os.path.normpath(target), home.folder):  # Where HOME is the private folder.
            target = home.real + target.removeprefix(home.folder)
        return record._replace(target=target)
    return record


def serve(call: Call, request: Grant) -> int:
    """Asks the user for one rule, and applies it to the run if they agree.

    The user is shown the very rule that is added, so it is never a pattern.
    """
    context, settings = call.context, call.context.settings
    try:
        record = record_of(request, settings.home)
        if not (rule := literal_rule(record)) or len(rule) > LONGEST_RULE:
            raise ValueError("name one host, path or command, without wildcards")
        addition = edit.Addition(request.kind, rule)
        site = discovery.find_site(context.outside().environ, settings.workspace)
        if verdict := edit.verdict_after(settings, site, addition):
            if verdict.action == "allow":
                call.write(f"{spell(request.kind, rule)} is allowed already.\n".encode())
                return 0
            record = record._replace(rule=verdict.rule, source=verdict.source, cause=verdict.cause)
            if request.kind == "env":  # One that `env.deny` names is refused below.
                record = record._replace(rule="only listed variables pass", source="built-in")
        edit.refuse_if_idle(context.settings_with((addition.key, rule)), site, addition)
    except (ValueError, PinfoldError) as error:
        raise ValueError(f"`{clip(request.target, 100)}`: {str(error).removesuffix('.')}") from None
    # The gate and the proxy follow links, so the user is told where this one leads.
    leads_to = os.path.realpath(rule) if request.kind in PATH_KINDS else rule
    note = f"It leads to {leads_to}. " * (leads_to != rule)
    record = call.settle(
        record._replace(reason=f"{note}The agent says: {clip(request.reason, LONGEST_REASON)}")
    )
    assert record.answer
    words = spell(request.kind, rule)
    if record.answer.choice in ("deny", "never"):
        raise RefusedError(f"the user said no to {words}. Do without it.")
    if not record.answer.allowed:
        why = OUTCOMES[record.answer.choice]
        raise RefusedError(f"not granted: {why}. The user can run, outside: pinfold allow {words}")
    later = "A new run has it" + f" after: pinfold allow {words}" * (record.answer.choice != "project")
    if request.kind == "env":
        raise RefusedError(f"the user agreed, but a variable cannot reach a run under way. {later}")
    if (outcome := context.grant((addition.key, rule))) not in ("whole", "but programs"):
        raise RefusedError(f"the user agreed, but {RELOADS[outcome]}, so it may still be blocked. {later}")
    caveat = f" It is {RELOADS[outcome]}." * (outcome != "whole")
    call.write(f"The user has allowed {words}.{caveat} Try again.\n".encode())
    return 0
