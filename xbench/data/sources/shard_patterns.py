"""A split that names its own shards, as timm takes it: `train-{000000..000009}.tar|COUNT`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from xbench.errors import UserError

_BRACES = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"([0-9]+)\.\.([0-9]+)")
_SHARD_SUFFIX = re.compile(r"\.(tar|tgz)\b")


def names_shards(split: str) -> bool:
    return bool(_SHARD_SUFFIX.search(split)) or ("{" in split and ".." in split)


@dataclass(frozen=True)
class ShardPattern:
    text: str

    @property
    def count(self) -> int | None:
        """The samples that it says the shards hold. For timm, 0 means unknown."""
        _, has_count, count = self.text.partition("|")
        if has_count and not count.strip().isdecimal():
            raise self.refusal(f"has {count!r} after the |. Give the number of samples there, or leave it out")
        return int(count or 0) or None

    def names(self) -> Iterator[str]:
        """One by one, so that a range with a digit too many ends at its first missing file."""
        for part in self.text.partition("|")[0].split("::"):
            if set(_BRACES.sub("", part)) & set("{}"):
                raise self.refusal("has braces that are nested or not closed. Write them as in train-{000..099}.tar")
            yield from self._expanded(part)

    def refusal(self, problem: str) -> UserError:
        return UserError(f"The split {self.text} (data.train_split or data.val_split) {problem}.")

    def _expanded(self, part: str) -> Iterator[str]:
        braces = _BRACES.search(part)
        if braces is None:
            yield part
            return
        for choice in self._choices(braces[1]):
            yield from (part[: braces.start()] + choice + rest for rest in self._expanded(part[braces.end() :]))

    def _choices(self, inside: str) -> Iterator[str]:
        if "," in inside:
            return iter(inside.split(","))
        numbers = _RANGE.fullmatch(inside)
        if numbers is None:
            raise self.refusal(
                f"has {{{inside}}}, which is neither a range as in {{000..099}} nor a list as in {{a,b}}"
            )
        is_padded = any(end.startswith("0") and end != "0" for end in numbers.groups())
        width = max(map(len, numbers.groups())) if is_padded else 0
        low, high = sorted(map(int, numbers.groups()))
        return (str(number).zfill(width) for number in range(low, high + 1))
