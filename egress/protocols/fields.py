"""The named fields of a request's body, as any server might read them: JSON's outermost, and a form's.

Many servers read JSON whatever the Content-Type says, and Rack reads a form where there is none.
"""

import json
import re
from collections.abc import Iterator
from urllib.parse import unquote, unquote_plus

# A name, a value, and whether they are a form's.
BodyField = tuple[str, str, bool]

# What may stand before JSON's first brace: white space, a byte order mark, and UTF-16's or UTF-32's zeros.
_PADDING = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"
_PART_HEADER = rb"(?i)content-(?:disposition|id)[ \t]*:(.*(?:\n[ \t].*)*)"
_PART_NAME = r"""(?i)(?:^|\bname[*\d]*\s*=)(?=\s*"?(?:[\w-]*'[\w-]*')?([^";\r\n]{0,200}))"""


def is_form(content_type: str) -> bool:
    return not content_type.strip() or bool(
        re.search("(?i)urlencoded|multipart/|application/http", content_type)
    )


def starts_as_json(start: bytes) -> bool | None:
    """None if that cannot be told yet."""
    return first == b"{" if (first := start.lstrip(_PADDING)[:1]) else None


def _of_json(body: bytes) -> Iterator[BodyField]:
    """A name that comes twice is given twice."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple, parse_int=bool, strict=False)
    try:
        pairs, _ = decoder.raw_decode(body.decode(json.detect_encoding(body), "replace").lstrip())
    except (ValueError, RecursionError):
        raise ValueError("it starts as JSON, and is none") from None
    return ((name, value, False) for name, value in pairs if isinstance(value, str))


def _of_parts(body: bytes) -> Iterator[BodyField]:
    """No boundary is followed, since servers differ on those. So a part's value is not known."""
    for header in re.finditer(_PART_HEADER, body):
        for name in re.findall(_PART_NAME, header[1].decode("latin-1").replace("\\", "")):
            yield unquote(name), "?", True


def fields(content_type: str, body: bytes) -> Iterator[BodyField]:
    """Raises ValueError, which quotes nothing of the body."""
    if re.search("(?i)application/http|multipart/(?!form-data)", content_type):
        raise ValueError("it may hold further requests")
    if starts_as_json(body):
        yield from _of_json(body)
    if "multipart/" in content_type.lower():
        yield from _of_parts(body)
    if "urlencoded" in content_type.lower() or not content_type.strip():
        for pair in body.replace(b";", b"&").split(b"&"):
            name, _, value = pair.decode("latin-1").partition("=")
            if value:
                yield unquote_plus(name), unquote_plus(value), True
