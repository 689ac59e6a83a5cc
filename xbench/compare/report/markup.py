"""Building HTML in which every plain string stays text."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """HTML that is already safe. Any other string is escaped on its way into a tag."""


def tag(name: str, *children: object, **attributes: str) -> Markup:
    """`class_` stands for `class`."""
    opening = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    if name == "img":  # it has no end tag
        return Markup(f"<{name}{opening}>")
    return Markup(f"<{name}{opening}>{join(children)}</{name}>")


def join(children: Iterable[object]) -> Markup:
    return Markup("".join(child if isinstance(child, Markup) else html.escape(str(child)) for child in children))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    head = tag("tr", *(tag("th", cell) for cell in header))
    return tag("table", head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))


def facts(pairs: Iterable[tuple[str, object]]) -> Markup:
    """A list of names and values, without those that have no value."""
    return tag("dl", *(join([tag("dt", name), tag("dd", value)]) for name, value in pairs if value))
