"""Which fields of GitHub's GraphQL schema stay within a repository.

The schema is one graph: from an issue, `author { repositories { ... } }` leads to all that the user can see.
So a field with fields of its own must be listed here, with the place to which it leads. There are no types in
a request, so a name is listed only if it is safe on every type that can be reached in that place.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

from egress.rules.graphql import Field

# `own` is the repository's. Of what is `linked` to it, as a parent issue or a project is, the title shows.
# What is merely `named`, as a person is or an issue that some text mentions, shows its name and no more.
Relation = Literal["own", "linked", "named"]

PAGING = "edges node nodes pageInfo"
OWN = """
    annotations autoMergeRequest baseRef blame branchProtectionRule checkRunCountsByState checkRuns checkSuite
    checkSuites codeOfConduct comment commentEdge comments commit commits contactLinks contexts
    defaultBranchRef entries file files fundingLinks history issue issueOrPullRequest issues issueTemplates
    label labelable labels languages latestOpinionatedReviews latestRelease latestReviews
    licenseInfo mergeCommit milestone milestones object originalCommit parents potentialMergeCommit
    primaryLanguage pullRequest pullRequestReview pullRequests pullRequestTemplates ranges reactionGroups
    reactions ref refs release releaseAssets releases replies replyTo repositoryTopics reviewRequests reviews
    reviewThreads statusCheckRollup statusContextCountsByState steps subIssuesSummary target tree
    workflow workflowRun
"""
LINKED = """
    blockedBy blocking issueType issueTypes parent projectCards projectItems projects projectsV2 subIssues
    templateRepository
"""
NAMED = """
    actor assignableUsers assignedActors assignees author authors closedByPullRequestsReferences
    closingIssuesReferences committer compare enabledBy forks headRef headRepository headRepositoryOwner
    mentionableUsers mergedBy owner repository requestedReviewer resolvedBy suggestedActors topic user users
    watchers
"""
NAMES = """
    __typename aheadBy behindBy cursor databaseId endCursor hasNextPage hasPreviousPage id login name
    nameWithOwner number slug sshUrl startCursor status totalCount url viewerPermission
"""
TITLES = (
    "closed color description hasIssuesEnabled hasWikiEnabled isPrivate optionId resourcePath state title"
)


def leading_to(relation: Relation, *names: str) -> dict[str, Relation]:
    return dict.fromkeys(" ".join(names).split(), relation)


EDGES: dict[Relation, dict[str, Relation]] = {
    "own": leading_to("own", PAGING, OWN) | leading_to("linked", LINKED) | leading_to("named", NAMED),
    "linked": leading_to("linked", PAGING, "column fieldValueByName project")
    | leading_to("named", "defaultBranchRef owner repository"),
    "named": leading_to("named", PAGING, "organization owner repository team user"),
}
LEAVES = {"linked": {*NAMES.split(), *TITLES.split()}, "named": set(NAMES.split())}
# A commit's authors are part of the commit, addresses and dates too.
OF_COMMITS = ("author", "authors", "committer")


def shows(relation: Relation, trail: tuple[str, ...], name: str) -> bool:
    """Whether a field without fields may be read. Rendered HTML quotes the titles of what a text mentions."""
    if relation == "own":
        return name not in ("tempCloneToken", "viewerPossibleCommitEmails") and not name.lower().endswith(
            "html"
        )
    return name in LEAVES[relation] or (name in ("email", "date") and not set(trail).isdisjoint(OF_COMMITS))


def ways_out(fields: Iterable[Field], relation: Relation, trail: tuple[str, ...]) -> Iterator[str]:
    """Each field that leaves the repository, after the one that it lies in, as `author.repositories`."""
    for field in fields:
        if field.fields and field.name in EDGES[relation]:
            yield from ways_out(field.fields, EDGES[relation][field.name], (*trail, field.name))
        elif field.fields or not shows(relation, trail, field.name):
            within = [name for name in trail if name not in PAGING.split()] or trail
            yield f"{within[-1]}.{field.name}"
