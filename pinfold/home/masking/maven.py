"""The reader for Maven's settings.xml."""

from xml.dom import minidom
from xml.parsers.expat import ExpatError

from pinfold.home.masking.masker import Masker, address
from pinfold.home.masking.results import Key, ReadError


def child_text(element: minidom.Element, name: str) -> str:
    children = (child for child in element.childNodes if child.nodeName == name)
    return "".join(n.data for c in children for n in c.childNodes if isinstance(n, minidom.Text)).strip()


def mask_element(
    element: minidom.Element, masker: Masker, key: Key, place: str, urls: dict[str, str]
) -> None:
    """Masks an element's attributes, text and children in place.

    `urls` has the address of each mirror and repository by its id, which a `<server>` refers to.
    """
    identifier = child_text(element, "id")
    key = (*key, element.tagName, identifier) if identifier else (*key, element.tagName)
    if element.tagName == "server":
        place = urls.get(identifier, "")
    elif element.tagName == "proxy":
        place = child_text(element, "host")
    for name, value in element.attributes.items():
        element.setAttribute(name, masker.value((*key, name), value, place))
    texts = []
    for child in list(element.childNodes):
        if isinstance(child, minidom.Element):
            mask_element(child, masker, key, place, urls)
        elif isinstance(child, minidom.Text):
            texts.append(child)
        else:
            element.removeChild(child)
    if value := "".join(text.data for text in texts).strip():
        # An HTTP header is a `<property>` with a `<name>` and a `<value>`.
        parent = element.parentNode
        is_header = element.tagName == "value" and isinstance(parent, minidom.Element)
        name = child_text(parent, "name") if is_header else ""  # type: ignore[arg-type]
        masked = masker.value(key, value, place, name)
        if masked != value:
            for text in texts:
                text.data = ""
            texts[0].data = masked


def mask_maven(text: str, masker: Masker) -> str:
    # Entities could hide a value or multiply the text, and Maven's settings have none.
    if "<!DOCTYPE" in text:
        raise ReadError.at(text, text.index("<!DOCTYPE"))
    try:
        root = minidom.parseString(text.encode("utf-8", "surrogateescape")).documentElement
    except (ExpatError, LookupError, ValueError) as error:  # The last two are for unknown encodings.
        raise ReadError(getattr(error, "lineno", 0)) from None
    assert root is not None
    urls = {
        child_text(element, "id"): address(child_text(element, "url"))
        for name in ("pluginRepository", "repository", "mirror")
        for element in root.getElementsByTagName(name)
    }
    mask_element(root, masker, (), "", urls)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{root.toxml()}\n'
