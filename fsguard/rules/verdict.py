"""What every file, command and socket decision returns."""

from typing import Literal, NamedTuple

Action = Literal["allow", "ask", "deny"]
# Why a verdict was given: a `rule` decided; a `veto` did, which no grant outranks; nothing names the target,
# so it is `unlisted`; or the check is `built-in`, and no policy changes it.
Cause = Literal["rule", "veto", "unlisted", "built-in"]
# Where a rule comes from: somebody has `written` it in a policy file or a flag; it is part of the shipped
# `baseline`, or of a `preset`; or it is `implied` by the machine and the workspace, as a folder on PATH is.
Origin = Literal["written", "baseline", "preset", "implied"]

STRICTNESS: dict[Action, int] = {"allow": 0, "ask": 1, "deny": 2}


class Vetting(NamedTuple):
    """A protected file that may change all the same, once its new content has passed a check."""

    format: str
    keys: tuple[str, ...] = ()

    @property
    def covers(self) -> bool:
        """Whether the rule holds beneath its name too."""
        return self.format in ("held", "git-hook")

    @property
    def is_project_setting(self) -> bool:
        """Whether the rule lapses among dependencies, and in a folder that the run has made."""
        return self.format in ("held", "dotenv", "package-json")


class Verdict(NamedTuple):
    """A decision. `rule` and `source` name its rule, and `reason` explains it.

    All three are worded for people. Code tells one kind of verdict from another by `cause`.
    """

    action: Action
    rule: str
    source: str
    reason: str = ""
    vetting: Vetting | None = None
    cause: Cause = "rule"
    # The very path or command that a person's denial names. It wins over a grant that names the same.
    forbids: str = ""

    @property
    def is_project_setting(self) -> bool:
        return bool(self.vetting and self.vetting.is_project_setting)


def built_in(rule: str, reason: str = "") -> Verdict:
    """A denial that no rule of the policy causes, and so none lifts."""
    return Verdict("deny", rule, "built-in", reason, cause="built-in")


def strictest(*verdicts: Verdict) -> Verdict:
    return max(verdicts, key=lambda verdict: STRICTNESS[verdict.action])
