"""A shim asks whether its command may start. The tree describes the command, so this is a guardrail."""

import os
import shlex

from fsguard.rules.commands import Invocation
from pinfold.log.groups import judged
from pinfold.log.record import Record
from pinfold.log.redaction import clip
from pinfold.requests.call import Call
from pinfold.requests.messages import Exec

LONGEST_COMMAND = 2 << 20  # Twice what macOS lets a program have.


def serve(call: Call, request: Exec) -> int:
    if not call.context.has_shims:
        raise ValueError("this run has no shims")
    name, *arguments = map(os.fsdecode, call.read_all(LONGEST_COMMAND).split(b"\0"))
    names, path = (name, os.path.basename(request.path)), os.fsencode(request.path)
    invocation = Invocation(names, path, tuple(arguments), "", request.sha256 or None, request.is_written)
    verdict = call.context.settings.guard.commands.decide(invocation)
    action, rule, source, reason, _, cause, forbids = verdict
    record = Record("exec", request.path, action, rule, source, reason, operation="exec")
    record = call.settle(judged(record._replace(arguments=(name, *arguments)), cause, forbids))
    if record.decision == "allow":
        call.context.open_binary(request.path)
        return 0
    command = clip(shlex.join(record.arguments), 100)
    call.complain(f"{command} is blocked by `{rule}` ({source})" + f": {reason}" * bool(reason))
    return 126
