"""Turns a push into the records that are judged, asked about and logged, by ssh and by HTTPS alike."""

from collections.abc import Collection

from egress.protocols.git import Push
from egress.rules import pushes
from egress.rules.hosts import Verdict, built_in
from egress.rules.pushes import PushPolicy
from pinfold.log.groups import judged
from pinfold.log.record import Record

# These have a space, which no ref has.
OPTION, LFS_OBJECTS, MALFORMED = "an option", "LFS objects", "what cannot be judged"


def record_of(
    kind: str, target: str, verdict: Verdict, operation: str, *arguments: str, port: int | None = None
) -> Record:
    record = Record(kind, target, *verdict[:4], port, operation=operation, arguments=arguments)
    return judged(record, verdict.cause, verdict.forbids, if_asked=True)


def records(policy: PushPolicy | None, push: Push, remote: str, defaults: Collection[str]) -> list[Record]:
    """One for each ref, in order, and then for each option. The push passes only if all of them do.

    An answer that lasts for the run covers the same `arguments` only, so those say whether it is a deletion.
    """
    found = []
    for update in push.updates:
        verdict, operation = pushes.decide(policy, update, defaults), "delete" if update.deletes else "update"
        found.append(record_of("push", update.name, verdict, operation, remote, operation))
    verdict = pushes.decide_extra(policy, is_option=True)
    return found + [record_of("push", OPTION, verdict, "option", remote, it) for it in push.options]


def upload_record(policy: PushPolicy | None, remote: str) -> Record:
    return record_of("push", LFS_OBJECTS, pushes.decide_extra(policy, is_option=False), "upload", remote)


def malformed_record(remote: str, why: str) -> Record:
    return record_of("push", MALFORMED, built_in("git's protocol", why), "", remote)


def reason(record: Record) -> str:
    """Why a record was denied, for git to show."""
    if not record.answer:
        return ": ".join(filter(None, (record.rule, record.reason)))
    outcome = "the user said no" if record.answer.choice in ("deny", "never") else "nobody said yes"
    question = f"{record.target} is {record.rule}" if record.cause == "unlisted" else "it is a question"
    return "; ".join(filter(None, (f"{question}, and {outcome}", record.reason)))


def reasons(push: Push, denied: Record) -> dict[str, str]:
    """What `egress.protocols.git.refusal` takes, once one of the push's records has been denied."""
    return {it.ref: reason(denied) for it in push.updates if denied.target in (it.name, OPTION)}
