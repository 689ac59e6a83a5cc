"""Small pieces of English that messages share."""

from collections.abc import Sequence


def counted(count: float, singular: str, plural: str = "") -> str:
    """`1 epoch`, `2.5 epochs`, `1,000 steps`."""
    number = f"{int(count):,}" if count == int(count) else f"{count:g}"
    return f"{number} {singular if count == 1 else plural or singular + 's'}"


def first_few(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (", ..." if len(names) > 4 else "")


def as_line(note: str) -> str:
    """A note or a warning, where it is printed outside the plan."""
    return note if note.startswith("warning: ") else f"note: {note}"
