"""Path rules, and the pure decision on reading, writing or running a path.

Rules are compiled into a trie of path components, which is run as a nondeterministic automaton. So the cost
of a decision grows with the depth of the path, and not with the number of rules.

Rules name paths, not inodes. Where mounts give a folder several names, the part of the trie that closes
something beneath one name is annexed to the others. Denials follow a file in this way. Grants do not.
"""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, Self

from fsguard.rules import globs
from fsguard.rules.aliases import Alias, Aliases, mirrors
from fsguard.rules.verdict import STRICTNESS, Action, Cause, Origin, Verdict, Vetting

Mode = Literal["strict", "compat", "permissive"]
Access = Literal["read", "write", "run"]
# No policy file has the kind "unlisted". It takes back the grants of the folders above a path, and of the
# path's other names, as if nothing had listed it.
Kind = Literal["read", "write", "run", "ask_read", "ask_write", "deny_read", "deny_write", "unlisted"]

EFFECTS: dict[Kind, dict[Access, Action]] = {
    "read": {"read": "allow"},
    "write": {"read": "allow", "write": "allow"},
    "run": {"read": "allow", "run": "allow"},
    "ask_read": {"read": "ask"},
    "ask_write": {"write": "ask"},
    "deny_read": {"read": "deny", "write": "deny"},
    "deny_write": {"write": "deny"},
    "unlisted": {"read": "deny", "write": "deny"},
}

OPEN_BY_DEFAULT: dict[Mode, tuple[Access, ...]] = {
    "strict": (),
    "compat": ("run",),
    "permissive": ("read", "write", "run"),
}

_UNLISTED: dict[Access, str] = {
    "read": "not a readable path",
    "write": "not a writable path",
    "run": "not in a system folder, a toolchain on PATH or a listed path",
}

PRIVATE = Verdict("allow", "private temp", "built-in", "each run has its own", cause="built-in")
_HOST_TEMP = "this is the host's temp folder under another name, and each run has its own"
_KNOWN_FOLDERS, _PATH_MAX = 4096, 4096
# Below the rank of every rule.
_FROM_ABOVE = (False, False, -1)


class PathRule(NamedTuple):
    """A grant, question or denial on what matches `pattern`, and on all that lies beneath.

    `pattern` is absolute and free of symbolic links; `text` is the rule as people are shown it.

    A `builtin` rule (baseline or preset) loses a tie. A rule with `vetting` is a `deny_write` on that
    one name, and on what lies beneath only if its format `covers` that. It stands in for a `deny_write` that
    it ties with and that covers more, so `hooks/*` can be closed and `hooks/*.sample` open.
    """

    kind: Kind
    pattern: bytes
    text: str
    source: str
    reason: str = ""
    builtin: bool = False
    vetting: Vetting | None = None
    origin: Origin = "written"


class _PathMatch(NamedTuple):
    """What one rule says of one access, at the node where its pattern ends.

    Each `group` is judged alone: 0 holds the main rules, and every other can only deny. Within a group the
    deepest match wins, and at one depth the highest `rank`: (literal, not built in, strictness).
    """

    group: int
    access: Access
    rank: tuple[bool, bool, int]
    hides: bool
    verdict: Verdict

    def order(self) -> tuple[object, ...]:
        # The rule's text settles a full tie, so that the order of rules never matters.
        vetting = self.verdict.vetting
        return self.rank, self.hides, bool(vetting and not vetting.covers), self.verdict[:4], vetting or ()


class _Node:
    """A state of the automaton: some patterns have matched up to here.

    A name leads on through `literals` and `wildcards`. `any_depth` (a `**`, which `loops`) and `annexes` are
    entered together with this node, without a name.
    """

    __slots__ = ("annexes", "any_depth", "fragment", "literals", "loops", "matches", "searches", "wildcards")

    def __init__(self, loops: bool = False, searches: int = 0) -> None:
        self.searches = searches  # How many `**` lead here.
        self.literals: dict[bytes, _Node] = {}
        self.wildcards: dict[bytes, _Node] = {}
        self.any_depth: _Node | None = None
        self.annexes: list[_Node] = []
        self.loops = loops
        self.fragment = b""
        self.matches: list[_PathMatch] = []

    def child(self, component: globs.Component) -> "_Node":
        if component.literal is not None:
            known = self.literals.get(component.literal)
            return known or self.literals.setdefault(component.literal, _Node(searches=self.searches))
        if component.expression is not None:
            child = self.wildcards.setdefault(component.expression, _Node(searches=self.searches))
            child.fragment = component.fragment
            return child
        self.any_depth = self.any_depth or _Node(loops=True, searches=self.searches + 1)
        return self.any_depth

    def matches_beneath(self) -> Iterator[_PathMatch]:
        unnamed = filter(None, [self.any_depth, *self.annexes])
        for node in (*self.literals.values(), *self.wildcards.values(), *unnamed):
            yield from node.matches
            yield from node.matches_beneath()

    def has_only_project_settings(self) -> bool:
        matches = itertools.chain(self.matches, self.matches_beneath())
        return all(match.verdict.is_project_setting for match in matches)

    def copy(self, convert: Callable[[_PathMatch], _PathMatch | None]) -> "_Node | None":
        """This node and all beneath it, with each match converted or dropped. None if no match is left."""
        copy = _Node(self.loops, self.searches)
        copy.fragment = self.fragment
        copy.matches = list(filter(None, map(convert, self.matches)))
        copy.literals = {key: it for key, node in self.literals.items() if (it := node.copy(convert))}
        copy.wildcards = {key: it for key, node in self.wildcards.items() if (it := node.copy(convert))}
        copy.any_depth = self.any_depth and self.any_depth.copy(convert)
        return copy if copy.matches or copy.literals or copy.wildcards or copy.any_depth else None


class Position(NamedTuple):
    """The automaton's state at a path. Equal positions give equal verdicts at and beneath them.

    `pending` are the nodes from which a deeper name could still match. `inherited` is the verdict of each
    (group, access) that holds beneath the path until a deeper rule matches.
    """

    pending: frozenset[_Node]
    inherited: dict[tuple[int, Access], Verdict]
    verdicts: dict[Access, Verdict]

    def marks(self, is_exempt: bool = False) -> Iterator[bytes]:
        """Each name that a rule could match next holds one of these, once it is put between slashes."""
        for node in self.pending:
            marked = [(b"/%s/" % name, child) for name, child in node.literals.items()]
            marked += [(child.fragment, child) for child in node.wildcards.values()]
            yield from (mark for mark, it in marked if not (is_exempt and it.has_only_project_settings()))


class _Denials(NamedTuple):
    """What the rules close at and beneath one name of a folder, to be carried to its other names."""

    pending: frozenset[_Node]
    inherited: frozenset[tuple[tuple[int, Access], Verdict]]

    def annex(self, own_nodes: Iterable[_Node], first_group: int) -> _Node:
        """A copy whose groups start at `first_group`, so that it can only deny.

        `own_nodes` are pending at the name that gets the copy. Their grants compete with the main rules as if
        they were written for the same name: a workspace that is mounted from /usr/src stays writable.
        """

        def carried(match: _PathMatch) -> _PathMatch:
            # A question is asked, and its answer kept, for one name. Under the others the answer is no.
            verdict = (
                match.verdict._replace(action="deny") if match.verdict.action == "ask" else match.verdict
            )
            return match._replace(group=first_group + match.group, verdict=verdict)

        def own_grant(match: _PathMatch) -> _PathMatch | None:
            return carried(match) if (match.group, match.verdict.action) == (0, "allow") else None

        annex = _Node()
        annex.matches = [carried(_PathMatch(*key, _FROM_ABOVE, False, it)) for key, it in self.inherited]
        copies = [*(it.copy(carried) for it in self.pending), *(it.copy(own_grant) for it in own_nodes)]
        annex.annexes = list(filter(None, copies))
        return annex


class FilePolicy:
    """The path rules of a run, compiled.

    `vetoes` are rule sets judged alone: where one denies, no other rule can reopen the path.

    `private` folders are replaced by empty ones for a run, and no rule applies in them, but for the
    `shared` folders inside them, which stay the host's. With `fold_case`, ASCII case does not tell
    names apart. What is closed under one of a folder's `aliases` is closed under all.
    """

    def __init__(
        self,
        mode: Mode,
        workspace: bytes,
        rules: Sequence[PathRule],
        vetoes: Sequence[Sequence[PathRule]] = (),
        private: Sequence[bytes] = (),
        shared: Sequence[bytes] = (),
        fold_case: bool = False,
        aliases: Aliases = (),
    ) -> None:
        self.mode = mode
        self.workspace = workspace
        self.rules = tuple(rules)
        self.vetoes = tuple(map(tuple, vetoes))
        self.private = tuple(dict.fromkeys(private))
        self.shared = tuple(shared)
        self.fold_case = fold_case
        self.aliases = tuple(map(tuple, aliases))
        self.defaults: dict[Access, Verdict] = {
            access: Verdict("allow", f"mode {mode}", "built-in", cause="unlisted")
            if access in OPEN_BY_DEFAULT[mode]
            else Verdict("deny", f"mode {mode}", "built-in", reason, cause="unlisted")
            for access, reason in _UNLISTED.items()
        }
        root = _Node()
        for group, members in enumerate((self.rules, *self.vetoes)):
            for rule in members:
                self._add(root, group, rule)
        if self.aliases:
            self._annex_aliases(root)
        self._root = self._walk(root, b"/")
        self._private = Position(frozenset(), {}, dict.fromkeys(_UNLISTED, PRIVATE))
        if mode == "strict":
            self._private.verdicts["run"] = self.defaults["run"]
        self._folders: dict[bytes, tuple[Position, bool]] = {}

    def with_rules(self, rules: Sequence[PathRule]) -> Self:
        """A copy that has these rules too. What a subclass has added stays."""
        vars(copy := object.__new__(type(self))).update(vars(self))
        kept = (self.vetoes, self.private, self.shared, self.fold_case, self.aliases)
        FilePolicy.__init__(copy, self.mode, self.workspace, (*self.rules, *rules), *kept)
        return copy

    def decide(self, access: Access, path: bytes) -> Verdict:
        """The verdict on an absolute, normalised path that holds no symbolic link."""
        return self.locate(path).verdicts[access]

    def locate(self, path: bytes) -> Position:
        if path == b"/":
            return self._root
        folder, _, name = path.rpartition(b"/")
        position, private = self._folders.get(folder) or self._locate_folder(folder)
        if (private and path not in self.shared) or path in self.private:
            return self._private
        return self.step(position, name)

    def step(self, position: Position, name: bytes) -> Position:
        """The position of `name` in the folder that is at `position`."""
        if self.fold_case:
            name = name.lower()
        reached = []
        for node in position.pending:
            if node.loops:
                reached.append(node)
            if name in node.literals:
                reached.append(node.literals[name])
            for expression, child in node.wildcards.items():
                if child.fragment in name and re.fullmatch(expression, name, re.DOTALL):
                    reached.append(child)
        return self._arrive(reached, position)

    def refusal_beneath(self, path: bytes, is_exempt: bool = False) -> Verdict | None:
        """A rule toward which this very name is a step, as `.git` is toward `.git/hooks`.

        Such a name must not become a symbolic link, or the refused name would lead somewhere writable.
        A pattern's first `**` does not count, since it passes through every name. A later one does:
        `**/.git/modules/**/config` allows no link under `modules`. With `is_exempt`, projects' settings
        do not count either.
        """
        steps = (node for node in self.locate(path).pending if not node.loops or node.searches > 1)
        verdicts = (match.verdict for node in steps for match in node.matches_beneath())
        refusals = (
            it for it in verdicts if it.action != "allow" and not (is_exempt and it.is_project_setting)
        )
        # A veto's rules are among the main rules too. Of the two copies, the veto's says that it is final.
        return min(refusals, key=lambda it: (it[:4], it.cause == "rule"), default=None)

    def grant_beneath(self, path: bytes) -> Verdict | None:
        """A rule that allows writing somewhere beneath this very name."""
        steps = (node for node in self.locate(path).pending if not node.searches)
        matches = (match for node in steps for match in node.matches_beneath())
        grants = (
            it.verdict for it in matches if (it.group, it.access, it.verdict.action) == (0, "write", "allow")
        )
        return min(grants, key=lambda it: it[:4], default=None)

    def _add(self, root: _Node, group: int, rule: PathRule) -> None:
        node = root
        literal = True
        for component in globs.parse(rule.pattern.lower() if self.fold_case else rule.pattern):
            node = node.literals.get(component.literal or b"") or node.child(component)
            literal = literal and component.literal is not None
        cause: Cause = "built-in" if rule.origin == "implied" else "veto" if group else "rule"
        is_named = literal and not rule.builtin and rule.kind in ("deny_read", "deny_write")
        forbids = os.fsdecode(globs.base(rule.pattern)[0]) if is_named else ""
        for access, action in EFFECTS[rule.kind].items():
            rank = (literal, not rule.builtin, STRICTNESS[action])
            verdict = Verdict(action, rule.text, rule.source, rule.reason, rule.vetting, cause, forbids)
            if rule.kind == "unlisted":
                rank, verdict = _FROM_ABOVE, self.defaults[access]
            node.matches.append(_PathMatch(group, access, rank, rule.kind == "deny_read", verdict))

    def _walk(self, root: _Node, path: bytes) -> Position:
        start = self._arrive([root], Position(frozenset(), {}, self.defaults))
        return functools.reduce(self.step, filter(None, path.split(b"/")), start)

    def _is_replaced(self, path: bytes) -> bool:
        """Whether a run sees nothing of the host's at or beneath `path`."""
        is_shared = any(globs.within(path, it) or globs.within(it, path) for it in self.shared)
        return not is_shared and any(globs.within(path, folder) for folder in self.private)

    def _annex_aliases(self, root: _Node) -> None:
        """Gives each name of a folder the denials of its other names, as further vetoes."""
        temp = _Node()
        for folder in self.private:
            rule = PathRule("deny_read", globs.escape(folder), PRIVATE.rule, PRIVATE.source, _HOST_TEMP, True)
            self._add(temp, 0, rule._replace(origin="implied"))
        temp_ends = {node for folder in self.private for node in self._walk(temp, folder).pending}
        mirrored = mirrors(self.aliases, self.workspace)

        def denials(name: Alias) -> _Denials:
            position = self._walk(root, name.path)
            inherited = {it for it in position.inherited.items() if it[1].action != "allow"}
            if name.mount_point in mirrored:
                inherited -= self._walk(root, mirrored[name.mount_point]).inherited.items()
            # A folder that somebody has mounted out of /tmp is meant to be seen, so that is not inherited.
            return _Denials(position.pending | self._walk(temp, name.path).pending, frozenset(inherited))

        # The trie changes only after every walk, so that no annex is copied again.
        annexes: list[tuple[bytes, _Node]] = []
        for names in self.aliases:
            known = {name.path: denials(name) for name in names}
            distinct = dict.fromkeys(known.values())
            for path, own in known.items():
                for other in () if self._is_replaced(path) else distinct:
                    missing = _Denials(other.pending - own.pending, other.inherited - own.inherited)
                    if path in self.private:
                        # /var/tmp may be a mount of /tmp, and must not close the folders shared there.
                        missing = missing._replace(pending=missing.pending - temp_ends)
                    if missing.pending or missing.inherited:
                        first_group = (len(annexes) + 1) * (len(self.vetoes) + 1)
                        annexes.append((path, missing.annex(own.pending, first_group)))
        for path, annex in annexes:
            for node in annex.annexes if path == b"/" else ():
                node.matches = []  # A rule on a second name of `/` is about that place: see `mirrors`.
            components = globs.parse(globs.escape(path.lower() if self.fold_case else path))
            functools.reduce(_Node.child, components, root).annexes.append(annex)

    def _locate_folder(self, folder: bytes) -> tuple[Position, bool]:
        """The folder's position, and whether it is private. The walk starts at the nearest known folder."""
        if len(self._folders) > _KNOWN_FOLDERS:
            self._folders.clear()
        walked = folder
        while walked and walked not in self._folders:
            walked = walked.rpartition(b"/")[0]
        position, private = self._folders.get(walked, (self._root, False))
        for name in folder[len(walked) :].split(b"/")[1:]:
            walked += b"/" + name
            private = (private and walked not in self.shared) or walked in self.private
            position = self.step(position, name)
            # Every folder on the way to a very long path would take memory that is quadratic in its length.
            if len(walked) <= _PATH_MAX or len(walked) == len(folder):
                self._folders[walked] = position, private
        return position, private

    def _arrive(self, reached: list[_Node], parent: Position) -> Position:
        """The position at which the nodes in `reached` are entered, one name below `parent`."""
        matches: list[_PathMatch] = []
        for node in reached:
            matches += node.matches
            reached += node.annexes
            if node.any_depth:
                reached.append(node.any_depth)
        if not matches and not parent.verdicts["write"].vetting:
            return Position(frozenset(reached), parent.inherited, parent.verdicts)
        matches.sort(key=_PathMatch.order)
        best = {(match.group, match.access): match for match in matches}
        inherited = parent.inherited | {
            (it.group, it.access): self._vetted(it, matches, parent) if vetting else it.verdict
            for it in matches
            if not (vetting := it.verdict.vetting) or vetting.covers
        }
        here = parent.inherited | {
            key: self._vetted(match, matches, parent) if match.verdict.vetting else match.verdict
            for key, match in best.items()
        }
        verdicts = dict(self.defaults)
        for group, access in sorted(here):
            verdict = here[group, access]
            verdicts[access] = _with_veto(verdicts[access], verdict) if group else verdict
        return Position(frozenset(reached), inherited, verdicts)

    def _vetted(self, winner: _PathMatch, matches: list[_PathMatch], parent: Position) -> Verdict:
        """Vetting narrows a write. It must not open one that would be closed without it."""
        key = (winner.group, winner.access)
        without = parent.inherited.get(key, None if winner.group else self.defaults["write"])
        for match in matches:
            if (match.group, match.access) == key and match.rank != winner.rank and not match.verdict.vetting:
                without = match.verdict
        # A project's setting lapses in places, and git's own checks must not lapse with it.
        is_gits = bool(winner.verdict.vetting and winner.verdict.vetting.format.startswith("git-"))
        if without and without.is_project_setting and is_gits:
            return winner.verdict
        return without._replace(action="deny") if without and without.action != "allow" else winner.verdict


def _with_veto(verdict: Verdict, veto: Verdict) -> Verdict:
    """`verdict`, narrowed by what another group of rules says of the same path."""
    if veto.action != "deny":
        return verdict
    if not veto.vetting or verdict.action == "allow" or verdict.vetting == veto.vetting:
        return veto
    # A verdict carries one check. Where a write would have to pass two, or a question too, it is refused.
    return verdict._replace(action="deny", vetting=None)
