"""Rules on the refs that a push changes, and the pure decision on each."""

import fnmatch
import re
from collections.abc import Collection
from typing import NamedTuple

from egress.rules.hosts import Verdict

BRANCHES, TAGS = "refs/heads/", "refs/tags/"
LONGEST_REF = 1024
# These count as default branches everywhere, since not every clone records its remote's.
USUAL_DEFAULTS = ("main", "master")
# What git-check-ref-format(1) forbids. A server may read such a name as another.
_BAD_REF = r"[\0- \x7f~^:?*\[\\]|\.\.|@\{|//|/\.|\.lock(?:/|\Z)|[./]\Z"


class RefUpdate(NamedTuple):
    """One ref that a push would move, make or delete, by its full name."""

    ref: str
    deletes: bool = False

    @property
    def name(self) -> str:
        """The ref as a rule spells it: a branch by its short name, if that could be nothing else."""
        short = self.ref.removeprefix(BRANCHES)
        return self.ref if short.startswith("refs/") else short


class PushRule(NamedTuple):
    """One entry of `git.push`. `pattern` is a full ref name, in which `*` also matches slashes."""

    pattern: str
    text: str
    source: str
    reason: str = ""


class PushPolicy(NamedTuple):
    """The rules on the refs that a push may change.

    What `rules` cover needs no question. All that a `ceiling` does not cover is denied.
    """

    rules: tuple[PushRule, ...] = ()
    ceiling: tuple[PushRule, ...] | None = None
    ceiling_source: str = ""


def is_ref(name: str) -> bool:
    return name.startswith("refs/") and len(name) <= LONGEST_REF and not re.search(_BAD_REF, name)


def full_name(text: str) -> str:
    return text if text.startswith("refs/") else BRANCHES + text


def parse_push_rule(text: str, source: str, reason: str = "") -> PushRule:
    if not is_ref(full_name(text).replace("*", "x")):
        raise ValueError(f"`{text}` names no ref. Write a branch, as in `agent/*`, or `refs/tags/v1.0`")
    if text.startswith(TAGS) and "*" in text:
        raise ValueError(f"`{text}` would match nothing: a tag passes only if it is named exactly")
    return PushRule(full_name(text), text, source, reason)


def needs_exact_name(update: RefUpdate, defaults: Collection[str]) -> str:
    """What kind of update this is, if it is one that no wildcard covers. Some servers ignore case."""
    ref = update.ref.casefold()
    if update.deletes:
        return "a deletion"
    if ref.startswith(TAGS):
        return "a tag"
    is_default = any(ref == (BRANCHES + it).casefold() for it in (*USUAL_DEFAULTS, *defaults))
    return "the default branch" if is_default else ""


def decide(policy: PushPolicy | None, update: RefUpdate, defaults: Collection[str]) -> Verdict:
    """The verdict on one ref. `defaults` are the names that the remote's default branch may have."""
    rules, ceiling, ceiling_source = policy or PushPolicy()
    special = needs_exact_name(update, defaults)
    reason = f"{special} passes only if it is named exactly" if special else ""

    def covers(rule: PushRule) -> bool:
        return rule.pattern == update.ref or (not special and fnmatch.fnmatchcase(update.ref, rule.pattern))

    if ceiling is not None and not any(map(covers, ceiling)):
        reason = reason or "only the refs listed there can be pushed"
        return Verdict("deny", "outside managed.push", ceiling_source, reason, "veto")
    if rule := next(filter(covers, rules), None):
        return Verdict("allow", rule.text, rule.source, rule.reason)
    return Verdict("ask", "not in git.push", "default", reason, "unlisted")


def decide_extra(policy: PushPolicy | None, is_option: bool) -> Verdict:
    """The verdict on what goes with a push and names no ref: a push option, or the upload of LFS objects.

    A forge may merge a branch at an option's word, so no rule covers one.
    """
    rules, ceiling, ceiling_source = policy or PushPolicy()
    reason = "a push option can merge or deploy" if is_option else ""
    if ceiling is not None and (is_option or not ceiling):
        return Verdict("deny", "outside managed.push", ceiling_source, reason, "veto")
    if rules and not is_option:
        return Verdict("allow", rules[0].text, rules[0].source, rules[0].reason)
    return Verdict("ask", "not in git.push", "default", reason, "built-in")
