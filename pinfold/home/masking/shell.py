"""The reader for shell scripts that set variables, such as direnv's .envrc. It runs nothing.

The script is split into words as a shell would split it. A word without a credential keeps its spelling.
"""

import re

from pinfold.home.masking import signs
from pinfold.home.masking.masker import Masker
from pinfold.home.masking.results import ReadError

SEPARATOR = re.compile(
    r"""(?P<comment>#.*)|<<<|<<-?[ \t]*(?P<delimiter>'[^'\n]+'|"[^"\n]+"|\\?[A-Za-z_][\w.-]*)"""
    r"|[ \t]+|\\\n|[\n;&|<>()]"
)
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[[^\]\s]{0,64}\])?\+?=")
EXPANSION = (
    r"(?P<command>\$\(|`)|\$(?P<variable>[A-Za-z_]\w*|[\d@*#?$!-])|(?P<braces>\$\{(?:[^{}]|\{[^{}]*\})*+\})"
)
UNQUOTED_PIECE = re.compile(
    rf"""{EXPANSION}|(?P<quote>")|'(?P<single>[^']*)'|\$'(?P<ansi>(?:\\.|[^'\\])*+)'|\\(?P<escaped>.)"""
    r"""|[^ \t\n;&|<>()'"\\$`]+|\$(?![{'])""",
    re.DOTALL,
)
QUOTED_PIECE = re.compile(rf"""{EXPANSION}|(?P<quote>")|\\(?P<escaped>["\\$`\n])|[^"\\$`]+|\\|\$(?!\{{)""")
DEFAULT = re.compile(r"""(\$\{(\w+):?[-=+])(["']?)(.*)\3\}""", re.DOTALL)
# Their arguments are their output, so in `TOKEN=$(echo ...)` those are the token.
PRINTERS = ("echo", "printf")
INCLUDERS = (".", "source", "source_env", "source_env_if_exists", "dotenv", "dotenv_if_exists")


def escape(text: str) -> str:
    return re.sub(r'["\\$`]', r"\\\g<0>", text)


class Script:
    """A position in a script. Each method reads on from it, and returns the masked form of what it read."""

    def __init__(self, text: str, masker: Masker) -> None:
        self.text, self.masker, self.position = text, masker, 0
        self.delimiters: list[str] = []

    def commands(self, closer: str = "", variable: str = "") -> str:
        """Reads commands up to and with `closer`. `variable` is the one that their output is assigned to."""
        start, depth, array = self.position, 0, ""
        pieces: list[str] = []
        words: list[str] = []
        while self.position < len(self.text):
            if closer and not depth and self.text.startswith(closer, self.position):
                self.position += 1
                return "".join(pieces) + closer
            if separator := SEPARATOR.match(self.text, self.position):
                self.position, mark = separator.end(), separator[0]
                depth += (mark == "(") - (mark == ")")
                if mark == "(" and pieces and (assignment := ASSIGNMENT.fullmatch(pieces[-1])):
                    array = assignment[1]
                elif mark == ")":
                    array = ""
                if mark in "\n;&|()":
                    words = []
                if separator["delimiter"]:
                    self.delimiters.append(separator["delimiter"].strip("\\'\""))
                if not separator["comment"] or (separator.start() == 0 and mark.startswith("#!")):
                    pieces.append(mark + (self.here_documents(variable) if mark == "\n" else ""))
                continue
            previous = words[-1] if words else ""
            is_output = bool(words) and (words[0] in PRINTERS or "<<<" in pieces[-2:])
            word = self.word(array or (variable if is_output else ""), previous, closer)
            if len(words) == 1 and previous in INCLUDERS:
                self.masker.includes.append(word.strip("'\""))
            words.append(word)
            pieces.append(word)
        if closer:
            raise ReadError.at(self.text, start)
        return "".join(pieces)

    def here_documents(self, variable: str) -> str:
        """Their text could be anything, and is often a key, so all of it is masked."""
        masked = ""
        for delimiter in self.delimiters:
            end = re.compile(rf"(?m)^\t*{re.escape(delimiter)}$").search(self.text, self.position)
            if not end:
                raise ReadError.at(self.text, self.position - 1)
            body = self.text[self.position : end.start()].removesuffix("\n")
            masked += f"{self.masker.secret((variable or delimiter,), body)}\n{delimiter}\n"
            self.position = end.end() + 1
        self.delimiters = []
        return masked

    def word(self, variable: str, previous: str, closer: str) -> str:
        """One word. If it is an assignment, or `variable` gets it, it is judged by that name."""
        head = ""
        if assignment := ASSIGNMENT.match(self.text, self.position):
            head, variable, previous, self.position = assignment[0], assignment[1], "", assignment.end()
        written, value, expansions = self.pieces(variable, closer)
        if not (head or written):
            raise ReadError.at(self.text, self.position)
        if not head and re.fullmatch(r"-[a-zA-Z]|%s(?:\\n)?", value):
            return written
        masked = self.masker.argument((variable or "argument",), previous, value)
        if masked == value:
            return head + written
        masked = re.sub(r"\\(\$\{\w+\})", lambda found: expansions.get(found[1], found[0]), escape(masked))
        return f'{head}"{masked}"'

    def pieces(self, variable: str, closer: str) -> tuple[str, str, dict[str, str]]:
        """A word as written, its value with `${NAME}` for each expansion, and the spelling of those."""
        written, value, start, quoted = [], [], self.position, False
        expansions: dict[str, str] = {}
        while piece := (QUOTED_PIECE if quoted else UNQUOTED_PIECE).match(self.text, self.position):
            if piece[0] == closer == "`" and not quoted:
                break
            self.position, kind, spelling = piece.end(), piece.lastgroup, piece[0]
            if kind == "command":
                spelling += self.commands("`" if spelling == "`" else ")", variable)
            elif kind == "braces":
                spelling = self.default(spelling, variable)
            if kind in ("command", "braces", "variable"):
                name = spelling.strip("${}")
                reference = f"${{{name if name.isidentifier() else f'_{len(expansions)}'}}}"
                expansions[reference] = reference if name.isidentifier() else spelling
                value.append(reference)
            elif kind == "quote":
                quoted = not quoted
            elif spelling != "\\\n":
                value.append(piece[kind or 0])
            written.append(spelling)
        if quoted:
            raise ReadError.at(self.text, start)
        return "".join(written), "".join(value), expansions

    def default(self, braces: str, variable: str) -> str:
        """Masks the default in `${NAME:-default}`, which is a value for both NAME and `variable`."""
        found = DEFAULT.fullmatch(braces)
        if not found or found[4].startswith(("$(", "`")):
            return self.masker.text((variable or "argument",), braces)
        head, name, quote, value = found.groups()
        judged_by = variable if variable and signs.is_credential(variable, value) else name
        return f"{head}{quote}{self.masker.value((judged_by,), value)}{quote}}}"


def mask_shell(text: str, masker: Masker) -> str:
    return Script(text, masker).commands()
