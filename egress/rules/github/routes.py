"""Which requests to GitHub's API go with the user's sign-in, and which go without."""

import re
from collections.abc import Sequence
from typing import Literal

# With the sign-in; without it, which shows only what anyone can see; or with it if the user agrees.
Handling = Literal["signed", "anonymous", "ask"]

# Beneath /repos/OWNER/NAME. Not its settings, hooks, keys, variables or alerts, which can hold secrets.
READ = r"""(
    /(assignees|branches|check-runs|check-suites|comments|commits|compare|contents|contributors|git|issues
     |labels|languages|license|milestones|pulls|readme|releases|statuses|tags|tarball|topics|zipball)(/.*)?
    | /actions/(artifacts|jobs|runs|workflows)(/.*)?
)?"""
# These quote other repositories.
LEADS_OUT = r"(?i)/issues/[^/]+/(dependencies|parent|sub_issues|timeline)\b.*|/compare/.*:.*"
WRITE = r"/(issues|pulls)(/\d+/comments)?|/pulls/\d+/comments/\d+/replies"
MUTATIONS = ("addComment", "addPullRequestReviewThreadReply", "createIssue", "createPullRequest")
PUBLIC = (
    r"/(repos|repositories|users|orgs|search(?!/code)|gists(?=/)|advisories|gitignore|licenses|meta)(/.*)?"
)


def handling(method: str, path: str, own: Sequence[str]) -> Handling:
    """`path` is decoded, and has no query. `own` are this repository's names there, in lower case."""
    reads = method in ("GET", "HEAD")
    if (found := re.fullmatch(r"/repos/([^/]+/[^/]+)(.*)", path)) and found[1].lower() in own:
        if reads and re.fullmatch(READ, found[2], re.VERBOSE) and not re.fullmatch(LEADS_OUT, found[2]):
            return "signed"
        return "signed" if method == "POST" and re.fullmatch(WRITE, found[2]) else "ask"
    if reads and path in ("/", "/rate_limit", "/user"):
        return "signed"
    return "anonymous" if reads and re.fullmatch(PUBLIC, path) else "ask"


def is_routine(path: str, own: Sequence[str]) -> bool:
    """The same, for a path that stands for something that a GraphQL request does."""
    what, _, repository = path.removeprefix("/graphql/").partition("/")
    return (what, repository) == ("query", "public") or (what in ("query", *MUTATIONS) and repository in own)
