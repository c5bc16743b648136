"""The profile's text, as the evaluator reads it, against the policy functions."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsguard.macos.seatbelt import filerules, merging, moves, programs, sbpl
from fsguard.rules import changes, globs
from fsguard.rules.commands import CommandPolicy, Invocation, parse_command_rule
from fsguard.rules.paths import EFFECTS, FilePolicy, PathRule
from fsguard.rules.verdict import Vetting
from fsguard.wall import WallError
from tests.fsguard.macos.fakes.seatbelt import Profile

EXAMPLES = int(os.environ.get("PINFOLD_TEST_EXAMPLES", 250))
many = settings(max_examples=EXAMPLES, deadline=None, derandomize=True, database=None)

ODD = ['q"x', "b\\s", "(a|b)", "a.c", "$^+{1}", "x y", "*", "[a]", "é", ";#'", '") (allow default) ("']
WILDCARDS = ["*", "a*", "*c", '*"*', "*.?", "?", "[ab]", "[!a]", "[]^-]*", "[A-C]*", "\\**"]
names = st.sampled_from(["a", "b", "A"]) | st.sampled_from(["a", "b", "abc", "^", *ODD])
literals = names.map(lambda name: globs.escape(name.encode()).decode())
steps = st.one_of(literals, literals, st.sampled_from(WILDCARDS), st.just("**"))
FORMATS = [None, None, "any", "git-config", "git-link"]


@st.composite
def rules(draw, exact):
    kind = draw(st.sampled_from(list(EFFECTS)))
    parts = draw(st.lists(steps, min_size=1, max_size=4))
    if kind == "unlisted":  # It is only ever made for the home folder.
        parts = draw(st.lists(literals, min_size=1, max_size=2))
    if exact and not kind.startswith("deny"):
        parts = ["*" if part == "**" else part for part in parts]
    vetted = draw(st.sampled_from(FORMATS)) if kind == "deny_write" and not exact else None
    pattern = "/" + "/".join(parts)
    vetting = vetted and Vetting(vetted)
    return PathRule(kind, pattern.encode(), f"{kind} {pattern}", "", "", draw(st.booleans()), vetting)


@st.composite
def policies(draw, exact):
    mode = draw(st.sampled_from(["strict", "compat", "permissive"]))
    written = draw(st.lists(rules(exact), min_size=1, max_size=7))
    vetoes = draw(st.lists(st.lists(rules(exact), max_size=3), max_size=1))
    if mode == "permissive":  # Nothing is unlisted there.
        written, *vetoes = (
            [it._replace(kind="deny_read") if it.kind == "unlisted" else it for it in group]
            for group in (written, *vetoes)
        )
    return FilePolicy(mode, b"/w", written, vetoes, fold_case=True)


def paths_near(files, random, alphabet):
    """Random paths would seldom meet a rule, let alone two. These are spliced from the rules' own names."""
    every = [globs.parse(rule.pattern) for group in (files.rules, *files.vetoes) for rule in group]
    for _ in range(40):
        parts = []
        for pattern in random.choices(every, k=random.randint(1, 2)):
            for component in pattern[random.choice([0, 0, len(parts)]) :]:
                count = random.randint(0, 2) if component.text == b"**" else 1
                parts += [component.literal or random.choice(alphabet).encode() for _ in range(count)]
        parts += [random.choice(alphabet).encode() for _ in range(random.randint(0 if parts else 1, 1))]
        yield b"/" + b"/".join(parts)


def profile_of(*rules, **options):
    section = sbpl.Section("rules", merging.merged([sbpl.deny("default"), *rules]))
    return Profile(sbpl.render([section], b"tag"), **options)


def both_verdicts(files, profile, path, gated, is_folder=False):
    opened = ("allow", "ask") if gated else ("allow",)
    read, run = (files.decide(access, path).action in opened for access in ("read", "run"))
    write = changes.write_verdict(files, path, is_folder).action in opened
    expected = {"file-read-data": read, "file-clone": read, "process-exec": run and read}
    expected |= dict.fromkeys(["file-write-data", "file-write-create", "file-link"], write)
    kind = "DIRECTORY" if is_folder else "REGULAR-FILE"
    return expected, {name: profile.allows(name, path.decode(), vnode_type=kind) for name in expected}


@many
@given(policies(exact=True), st.booleans(), st.booleans(), st.randoms(use_true_random=True))
def test_the_profile_gives_the_policys_verdicts(files, gated, bytewise, random):
    profile = profile_of(*filerules.compile_files(files, gated), bytewise=bytewise)
    for path in paths_near(files, random, ["a", "b", "B", "abc", "^", *ODD[:8]]):
        if path.isascii() or not any(b"?" in r.pattern or b"[!" in r.pattern for r in every_rule(files)):
            expected, found = both_verdicts(files, profile, path, gated)
            assert found == expected, path


def every_rule(files):
    return [rule for group in (files.rules, *files.vetoes) for rule in group]


@many
@given(policies(exact=False), st.booleans(), st.randoms(use_true_random=True))
@pytest.mark.heavy
def test_where_it_cannot_be_exact_the_profile_is_never_wider(files, bytewise, random):
    followed = moves.following_moves(files, gated=False)
    compiled = [*filerules.compile_files(followed, gated=False), *moves.pins(followed, gated=False)]
    profile = profile_of(*compiled, bytewise=bytewise)
    for path in paths_near(files, random, ["a", "b", "abc", "éé", "\n", "a\n", "x.é", *ODD]):
        expected, found = both_verdicts(files, profile, path, False, is_folder=random.random() < 0.3)
        assert [name for name in found if found[name] and not expected[name]] == [], (path, every_rule(files))


@st.composite
def command_rules(draw):
    action = draw(st.sampled_from(["allow", "ask", "deny"]))
    program = draw(st.sampled_from(["*", "cc", "c++", "a.c"]))
    place = draw(st.sampled_from([None, "/a", "/a/b", "/*/b", "/**/b"]))
    return parse_command_rule(action, program, "", builtin=draw(st.booleans()), path=place)


@many
@given(st.lists(command_rules(), max_size=6), st.lists(command_rules(), max_size=2))
def test_program_rules_give_the_policys_verdicts(written, veto):
    commands = CommandPolicy(written, [veto])
    everywhere = sbpl.allow("process-exec*", [sbpl.call("subpath", b"/")])
    profile = profile_of(everywhere, programs.compile_commands(commands, {}))
    for folder in ("/a", "/a/b", "/c/b", "/c/d/b", "/c"):
        for name in ("cc", "c++", "a.c", "abc", "gcc"):
            verdict = commands.decide(Invocation((name,), f"{folder}/{name}".encode()))
            assert profile.allows("process-exec", f"{folder}/{name}") == (verdict.action == "allow")


@pytest.mark.parametrize(
    ("path", "cause"), [(b"/a\nb", "control character"), (b"/\xff", "not UTF-8"), (b"/a" * 600, "too long")]
)
def test_a_path_that_no_profile_can_hold_is_an_error(path, cause):
    files = FilePolicy("compat", b"/w", [PathRule("deny_read", path, "", "")])
    with pytest.raises(WallError, match=cause):
        profile_of(*filerules.compile_files(files, gated=False))


def test_a_rule_with_an_empty_list_of_filters_allows_nothing():
    assert not profile_of(sbpl.allow("network-outbound", [])).allows("network-outbound")
    assert profile_of(sbpl.allow("network-outbound")).allows("network-outbound")
