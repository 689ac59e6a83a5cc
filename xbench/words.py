"""Small pieces of English that messages share."""


def counted(count: float, singular: str, plural: str = "") -> str:
    """`1 epoch`, `2.5 epochs`, `1,000 steps`."""
    number = f"{int(count):,}" if count == int(count) else f"{count:g}"
    return f"{number} {singular if count == 1 else plural or singular + 's'}"
