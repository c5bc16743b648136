"""Compiles the layers' paths into the rules that the gate judges by."""

import glob
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fsguard.rules import globs
from fsguard.rules.aliases import Aliases, other_names
from fsguard.rules.paths import EFFECTS, FilePolicy, Kind, Mode, PathRule
from fsguard.rules.verdict import Vetting
from pinfold.errors import PinfoldError
from pinfold.policy.compile.implied import Survey, system_layer
from pinfold.policy.discovery import POLICY_FILE
from pinfold.policy.keys import Entry
from pinfold.policy.layers import Layer, setting, vetoes, without_answered
from pinfold.policy.patterns import PatternResolver, Resolution, UnsetVariable, floats, literal

GRANTS = ("read", "write", "run")
DENIALS = ("deny_read", "deny_write")
PRIVATE = (b"/tmp", b"/var/tmp", b"/dev/shm") if sys.platform == "linux" else ()


def rule_text(kind: str, entry: Entry) -> str:
    """The name that all rules made from one entry go by."""
    return f"{kind} {entry.match}"


class TracedEntry(NamedTuple):
    """A path entry of a layer, with where it leads once its variables and symbolic links are resolved."""

    layer: Layer
    kind: Kind
    entry: Entry
    route: Resolution

    def rule(self, pattern: bytes, kind: Kind | None = None) -> PathRule:
        entry, layer = self.entry, self.layer
        vetting = Vetting(entry.detail("vet"), entry.detail("keys") or ()) if entry.details else None
        text = rule_text(self.kind, entry)
        return PathRule(
            kind or self.kind, pattern, text, layer.source, entry.reason, layer.builtin, vetting, layer.kind
        )


class PathCompiler:
    """Turns the layers' path entries into a `FilePolicy` over real paths.

    Its main care is the planted link: a symbolic link that an earlier run made in a writable folder, to aim a
    grant at some other place. A grant that leads through such a link lapses. `notes` tell the user so, and
    `lapsed` has the note for each entry that a person wrote.
    """

    def __init__(self, layers: Sequence[Layer], survey: Survey, resolver: PatternResolver) -> None:
        self.notes: list[str] = []
        self.lapsed: dict[str, str] = {}
        self._survey = survey
        self._site = survey.site
        self._resolver = resolver
        self._mode: Mode = setting(layers, "mode")[0]
        self._layers = [layers[0], survey.granted, *layers[1:]]
        self._traced = [item for layer in self._layers for item in self._trace_layer(layer)]
        self._listed = {(item.kind, item.route) for item in self._traced if not item.layer.builtin}
        self._writable = [
            globs.base(pattern)[0]
            for item in self._traced
            if item.kind in ("write", "ask_write")
            for pattern in (item.route.target, *item.route.aliases)
        ]

        # The routes of what is opened without a person's asking, for the links on them.
        self._system_routes: list[Resolution] = []

    @property
    def opens_home(self) -> bool:
        """Whether the tree has the real HOME: the policy opens it whole, or it is not the user's own."""
        site, home = self._site, os.fsencode(self._site.home)
        if self._mode == "permissive" or not site.grants_workspace or site.workspace_spans_home:
            return True
        if home in (b"/", *map(os.path.realpath, PRIVATE)) or not os.path.isdir(home):
            return True
        opened = (item for item in self._traced if item.kind not in DENIALS)
        bases = (globs.base(it.route.target) for it in opened if not self._planted_link(it.layer, it.route))
        return any(is_whole and globs.within(home, path) for path, is_whole in bases)

    def route(self, layer: Layer, key: str, text: str, grants: bool) -> Resolution | None:
        """Resolve an entry, or give None if it lapses because a variable is not set.

        A denial that a person wrote must not lapse, so there that is an error.
        """
        try:
            return self._resolver.resolve(text, layer.base)
        except UnsetVariable as error:
            if layer.builtin:
                return None
            if not grants:
                raise PinfoldError(f"{layer.source}: {key}: `{text}`: {error}") from None
            self._lapse(layer, text, f"`{text}` grants nothing, as ${error.name} is not set.")
            return None
        except ValueError as error:
            raise PinfoldError(f"{layer.source}: {key}: `{text}`: {error}") from None

    def grant(self, layer: Layer, key: str, text: str) -> Resolution | None:
        """As `route`, for a grant: it also lapses if it leads through a link that could be planted."""
        route = self.route(layer, key, text, grants=True)
        if route and self._planted_link(layer, route):
            self._note_link(layer, text, route)
            return None
        return route

    def existing(self, layer: Layer, key: str, text: str) -> list[str]:
        """The paths that exist and match an entry, as it spells them. An unset variable matches none."""
        try:
            pattern = self._resolver.expand(text, layer.base)
            base, is_whole = globs.base(pattern)
        except UnsetVariable:
            return []
        except ValueError as error:
            raise PinfoldError(f"{layer.source}: {key}: `{text}`: {error}") from None
        if not os.path.exists(base):
            return []
        rest = (it.text for it in globs.parse(pattern)[len(globs.parse(globs.escape(base))) :])
        found = [base] if is_whole else sorted(glob.glob(b"/".join([glob.escape(base), *rest])))
        return list(map(os.fsdecode, found))

    def is_planted(self, path: str) -> bool:
        """Whether the path leads through a link that a sandbox could have made."""
        return self._planted_link(self._layers[0], self._resolver.trace(literal(path))) is not None

    def policy(self, sockets: Sequence[Resolution], own_rules: Sequence[PathRule] = ()) -> FilePolicy:
        """The rules and vetoes, and which entries of the private temporary folders stay the host's.

        `own_rules` are those of the private home, if the tree has one.
        """
        rules = [(item.layer, rule) for item in self._traced for rule in self._certain_rules(item)]
        opened = [globs.base(rule.pattern)[0] for _, rule in rules if rule.kind not in DENIALS]
        folders = dict.fromkeys(filter(os.path.isdir, map(os.path.realpath, PRIVATE)))
        private = [folder for folder in folders if folder not in opened]
        tentative = [(item.layer, rule) for item in self._traced for rule in self._tentative_rules(item)]
        rules += self._system_rules([rule for _, rule in rules])
        rules += [(self._layers[0], rule) for rule in own_rules]
        rules += self._reopening_nothing(tentative, [rule for _, rule in rules])
        rules = without_answered(rules, answers)
        aliases = mount_aliases()
        if own_rules:
            rules = without_idle_denials(rules, literal(self._site.home), aliases)
        core = self._trace_layer(self._survey.core)
        return FilePolicy(
            self._mode,
            os.fsencode(self._site.workspace),
            [rule for _, rule in rules],
            [
                *vetoes(rules, lambda rule: rule.kind in DENIALS),
                [rule for item in core for rule in self._spellings(item)],
            ],
            private,
            shared_entries(private, [*opened, *self._needed_paths(sockets)]),
            ignores_case(self._site.workspace),
            aliases,
        )

    def _trace_layer(self, layer: Layer) -> Iterator[TracedEntry]:
        top_folder, anywhere = os.fsencode(layer.base) + b"/", literal(layer.base).rstrip(b"/") + b"/**/"
        for kind in EFFECTS:
            key, grants = f"filesystem.{kind}", kind in GRANTS
            for entry in layer.entries(key) + (layer.entries("home.deny_write") * (kind == "deny_write")):
                text = entry.match
                if not grants and floats(text):
                    text = f"**/{text}"
                if layer.kind == "baseline" and text.startswith("**/"):
                    # There are many of these, and few are at the top. The workspace's path has no link.
                    name = os.fsencode(text[3:])
                    if not os.access(top_folder + name.partition(b"/")[0], os.F_OK, follow_symlinks=False):
                        yield TracedEntry(layer, kind, entry, Resolution(anywhere + name))
                        continue
                if route := self.route(layer, key, text, grants):
                    yield TracedEntry(layer, kind, entry, route)
                # Finding every link that `**/.env` matches would take a scan. The usual one is at the top.
                if not grants and text.startswith("**/"):
                    top = self.route(layer, key, f"./{text[3:]}", grants)
                    if route and top and len(top.links) > len(route.links):
                        yield TracedEntry(layer, kind, entry, top)

    def _planted_link(self, layer: Layer, route: Resolution) -> bytes | None:
        """A link on the way that an earlier run could have made, to aim the rule somewhere else."""
        for link in route.links:
            is_writable = any(globs.within(link, tree) for tree in self._writable)
            if not (is_writable or (self._mode == "permissive" and self._user_may_replace(link))):
                continue
            # A preset cannot be told the real path, so listing a link's target vouches for the link.
            if not (layer.builtin and self._is_listed("write", self._target_of(link))):
                return link
        return None

    def _target_of(self, link: bytes) -> bytes:
        return self._resolver.trace(globs.escape(link)).target

    def _user_may_replace(self, link: bytes) -> bool:
        folder = os.path.dirname(link)
        # Links such as /bin and /etc/localtime are the system's, and protected from root too.
        return folder not in (b"/", b"/etc") and os.access(folder, os.W_OK)

    def _lapse(self, layer: Layer, text: str, why: str) -> None:
        self.notes.append(f"{layer.source}: {why}")
        if not layer.builtin:
            self.lapsed.setdefault(text, self.notes[-1])

    def _note_link(self, layer: Layer, text: str, route: Resolution) -> None:
        link = self._planted_link(layer, route) or b"/"
        lapse = "grants nothing where" if layer.builtin else f"`{text}` grants nothing, as"
        meant = self._target_of(link) if layer.builtin else route.target
        self._lapse(
            layer,
            text,
            f"{lapse} it leads through the link {os.fsdecode(link)}, which a sandbox can "
            f"change. If you mean {os.fsdecode(meant)}, list that path.",
        )

    def _spellings(self, item: TracedEntry) -> Iterator[PathRule]:
        """An entry's rules. A grant covers its target alone, and a denial also each link on the way."""
        layer, kind, _, route = item
        if kind in GRANTS:
            if not self._planted_link(layer, route):
                yield item.rule(route.target)
            return
        yield from map(item.rule, route.aliases)
        # People link a history file to /dev/null, and set core.hooksPath to it, to switch them off.
        if route.target != b"/dev/null":
            yield item.rule(route.target)

    def _may_reopen(self, item: TracedEntry) -> bool:
        """Whether a planted link could aim this question or vetted write at a denial, and so loosen it."""
        is_loose = item.kind not in GRANTS and (item.kind not in DENIALS or bool(item.entry.details))
        return is_loose and self._planted_link(item.layer, item.route) is not None

    def _tentative_rules(self, item: TracedEntry) -> list[PathRule]:
        """The rules of an entry that apply only if they loosen nothing: see `_reopening_nothing`."""
        return [item.rule(item.route.target)] if self._may_reopen(item) else []

    def _certain_rules(self, item: TracedEntry) -> Iterator[PathRule]:
        """The rules of an entry that apply whatever the other rules say."""
        layer, kind, entry, route = item
        if self._may_reopen(item):
            yield from map(item.rule, route.aliases)
        elif kind in GRANTS and self._planted_link(layer, route):
            if not self._is_listed(kind, route.target):
                self._note_link(layer, entry.match, route)
        # A lid cannot leave room for a file that is not there, so the gate would have to serve every read.
        elif not (kind == "read" and layer.builtin) or os.path.exists(globs.base(route.target)[0]):
            yield from self._spellings(item)
            is_listed = not layer.builtin or (kind == "read" and layer.kind == "preset")
            if self._mode == "strict" and kind in GRANTS and is_listed:
                yield item.rule(route.target, "run")
            if kind == "ask_write" and not route.target.startswith(b"/**") and self._mode == "compat":
                yield item.rule(route.target, "read")._replace(builtin=True)
            # Hooks are closed one by one, so that git can make their folder. That would outrank this rule.
            if kind in ("write", "ask_write") and route.target.endswith(b"/.git/hooks"):
                yield item.rule(route.target + b"/*")

    def _is_listed(self, kind: Kind, target: bytes) -> bool:
        """Whether a person has listed this very path, by a spelling without links."""
        return (kind, Resolution(target)) in self._listed

    def _system_rules(self, rules: Sequence[PathRule]) -> list[tuple[Layer, PathRule]]:
        """The grants that nobody wrote, but for those that `rules` hide. Permissive mode needs none."""
        everything = PathRule("read", b"/", "read /", "built-in", "as in srt", True, origin="implied")
        if self._mode == "permissive":
            return []
        if not self._site.grants_workspace and self._mode == "compat":
            return [(self._layers[0], everything)]
        key = "home.tools"
        tools = [
            path
            for layer in self._layers
            for entry in layer.entries(key)
            for path in self.existing(layer, key, entry.match)
            if not self.is_planted(path)
        ]
        traced = list(self._trace_layer(system_layer(self._survey, tools, self._resolver, self.is_planted)))
        self._system_routes = [item.route for item in traced]
        grants = [(item.layer, rule) for item in traced for rule in self._spellings(item)]
        # Of the many shipped denials, only those on the way to one of these grants are compiled here.
        opened = b"\0".join([b"", *(rule.pattern for _, rule in grants)])
        hiding = [
            rule
            for rule in rules
            if "read" in EFFECTS[rule.kind]
            if globs.has_special(rule.pattern) or b"\0" + rule.pattern in opened
        ]
        return self._reopening_nothing(grants, [everything, *hiding])

    def _reopening_nothing(
        self, tentative: Sequence[tuple[Layer, PathRule]], rules: Sequence[PathRule]
    ) -> list[tuple[Layer, PathRule]]:
        """Keep the tentative rules whose path `rules` leave open, so that none undoes a denial."""
        if not tentative:
            return []
        mode: Mode = "compat" if self._mode == "strict" else self._mode
        written = FilePolicy(mode, os.fsencode(self._site.workspace), rules)
        return [
            (layer, rule)
            for layer, rule in tentative
            if all(
                written.decide(access, globs.base(rule.pattern)[0]).action == "allow"
                for access in EFFECTS[rule.kind]
            )
        ]

    def open_routes(self, sockets: Sequence[Resolution]) -> list[Resolution]:
        """The way to each thing that the tree is to find, once `policy` has been called."""
        site, baseline = self._site, self._layers[0]
        routes = [self._resolver.trace(literal(path)) for path in self._survey.named_paths]
        routes += [item.route for item in self._traced if item.kind not in DENIALS and item.route.links]
        routes = [it for it in (*routes, *self._system_routes) if not self._planted_link(baseline, it)]
        own = (site.workspace, site.environ["HOME"])
        return [*routes, *sockets, *(self._resolver.trace(literal(path)) for path in own)]

    def _needed_paths(self, sockets: Sequence[Resolution]) -> list[bytes]:
        """What must stay visible if it lies in a private folder, with the links that lead there."""
        routes = self.open_routes(sockets)
        return [path for route in routes for path in (*route.links, globs.base(route.target)[0])]


def answers(grant: PathRule, question: PathRule) -> bool:
    return grant.pattern == question.pattern and question.kind == f"ask_{grant.kind}"


def without_idle_denials(
    rules: Sequence[tuple[Layer, PathRule]], home: bytes, aliases: Aliases
) -> list[tuple[Layer, PathRule]]:
    """Drop the baseline's denials of what does not exist in a closed home, and is near nothing opened.

    They decide nothing, and are most of the rules that a launch would compile twice.
    """
    bases = {globs.base(rule.pattern)[0] for _, rule in rules if rule.kind not in (*DENIALS, "unlisted")}
    opened = tuple(it.rstrip(b"/") + b"/" for path in bases for it in (path, *other_names(aliases, path)))
    in_home = tuple(it for it in opened if it.startswith(home + b"/"))
    if (home + b"/").startswith(opened):
        return list(rules)

    def is_idle(rule: PathRule) -> bool:
        path = rule.pattern + b"/"
        if rule.origin != "baseline" or rule.kind not in DENIALS or not path.startswith(home + b"/"):
            return False
        is_near = path.startswith(in_home) or any(it.startswith(path) for it in in_home)
        return not (is_near or globs.has_special(path) or os.path.lexists(rule.pattern))

    return [(layer, rule) for layer, rule in rules if not is_idle(rule)]


def shared_entries(private: Sequence[bytes], needed: Sequence[bytes]) -> list[bytes]:
    """The names directly inside a private folder that lead to a needed path, and so stay the host's."""
    return sorted(
        {
            folder + b"/" + path[len(folder) + 1 :].partition(b"/")[0]
            for folder in private
            for path in needed
            if path.startswith(folder + b"/")
        }
    )


def mount_aliases() -> Aliases:
    """The folders that are mounted at more than one path, so that a denial can cover each."""
    if not PRIVATE:  # Not Linux.
        return ()
    from fsguard.linux import mount_table

    return mount_table.aliases(mount_table.read())


def ignores_case(workspace: str) -> bool:
    """Whether the workspace's file system folds case.

    It looks a name up in the other case: one inside if there is one, since ext4 folds folder by folder.
    """
    for path in (f"{workspace}/.git", f"{workspace}/{POLICY_FILE}", workspace):
        folder, name = os.path.split(path)
        other = os.path.join(folder, name.swapcase())
        if name != name.swapcase() and os.path.lexists(path):
            return os.path.lexists(other) and os.path.samestat(os.lstat(path), os.lstat(other))
    return sys.platform == "darwin"
