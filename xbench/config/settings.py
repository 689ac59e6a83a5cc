"""How a setting is declared: its allowed values, and what it means to resuming, `diff` and the other ranks."""

import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import reduce
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Rule:
    """What a value must be. For a list, `test` sees the whole list."""

    text: str
    test: Callable[[Any], bool]
    once: "Rule | None" = None  # the wider rule of an earlier release, which holds for the values that a run has stored

    def narrowed_from(self, once: "Rule") -> "Rule":
        return replace(self, once=once)


def one_of(*choices: str) -> Rule:
    return Rule("one of " + ", ".join(choices), choices.__contains__)


def each(length: int, rule: Rule) -> Rule:
    once = rule.once and each(length, rule.once)
    return Rule(f"{length} numbers, each {rule.text}", lambda v: len(v) == length and all(map(rule.test, v)), once)


def span(rule: Rule) -> Rule:
    pair, once = each(2, rule), rule.once and span(rule.once)
    return Rule(f"[low, high], each {rule.text}", lambda v: pair.test(v) and v[0] <= v[1], once)


def between(low: float, high: float) -> Rule:
    return Rule(f"from {_written(low)} to {_written(high)}", lambda v: low <= v <= high)


def positive_up_to(high: float) -> Rule:
    return Rule(f"above 0 and at most {_written(high)}", lambda v: 0 < v <= high)


def _written(bound: float) -> str:
    """4096 and 0.1 as they are, and 1e6 and 1e-6 in short."""
    return str(bound) if isinstance(bound, int) else re.sub(r"e\+?(-?)0?", r"e\1", f"{bound:g}")


def _are_weights(value: Any) -> bool:
    numbers = value if isinstance(value, list) else [value]
    return all(type(number) in (int, float) and 0 <= number <= 1e9 for number in numbers) and any(numbers)


def _are_names(value: Any) -> bool:
    names = as_list(value)
    return bool(names) and all(type(name) in (str, int) and name != "" for name in names)


def as_list(value: Any) -> list[Any]:
    """For a setting that takes one value or several."""
    return [] if value is None else value if isinstance(value, list) else [value]


POSITIVE = Rule("above 0", lambda v: 0 < v < float("inf"))
NON_NEGATIVE = Rule("0 or more", lambda v: 0 <= v < float("inf"))
PROBABILITY = between(0, 1)
BELOW_ONE = Rule("from 0 to below 1", lambda v: 0 <= v < 1)
SHARE = positive_up_to(1)
# Far beyond any recipe's values, yet their products and squares still fit in float32.
STRENGTH = between(0, 1e6).narrowed_from(NON_NEGATIVE)
DIVISOR = between(1e-6, 1e6).narrowed_from(POSITIVE)
NAMES = Rule("a name or a list of names", _are_names)
WEIGHTS = Rule(
    "balanced, a number, or a list of one number a class, each from 0 to 1e9",
    lambda v: v == "balanced" or _are_weights(v),
)


class Impact(NamedTuple):
    """How `diff` ranks and explains a difference. The weight is a judgement from published ablations."""

    weight: float
    why: str
    title: str = ""


@dataclass(frozen=True)
class Setting:
    """One leaf of the schema, under its dotted key."""

    key: str
    type: Any
    kind: str  # recipe, execution or precision
    help: str
    rule: Rule | None
    impact: Impact | None = None  # None: that of its section
    idle: Callable[[Any], bool] | None = None  # whether the rest of a config leaves it without effect
    folded: bool = False  # it reaches training only through a derived value, such as the peak LR
    replaced_by: tuple[str, ...] = ()  # the user's parts that take its place: model, loss, task or transform
    per_node: bool = False  # ranks may differ in it
    caveat: str = ""  # of an execution key: when a difference is not harmless after all
    locates_data: bool = False
    is_path: bool = False  # a leading ~ stands for a home folder
    added: bool = False  # newer than the first release, so the recipe's hash leaves out its default

    def value(self, config: Any) -> Any:
        return reduce(getattr, self.key.split("."), config)

    def is_replaced_in(self, config: Any) -> bool:
        return any(part in config.run.own_parts for part in self.replaced_by)

    def acts_in(self, config: Any) -> bool:
        return not (self.is_replaced_in(config) or (self.idle and self.idle(config)))


def _declaring(kind: str) -> Callable[..., Any]:
    def declare(default: Any, help: str, rule: Rule | None = None, **meaning: Any) -> Any:
        metadata = {"kind": kind, "help": help, "rule": rule, **meaning}
        if isinstance(default, list | dict):
            return field(default_factory=lambda: deepcopy(default), metadata=metadata)
        return field(default=default, metadata=metadata)

    return declare


recipe = _declaring("recipe")  # changes the result
execution = _declaring("execution")  # changes speed or bookkeeping, and at most the rounding
precision = _declaring("precision")  # changes rounding, so it is always reported


def section(of: type, impact: Impact | None = None) -> Any:
    """A group of settings. `impact` is for those that have none of their own."""
    return field(default_factory=of, metadata={"impact": impact})


def settings_of(schema: Any, prefix: str = "", impact: Impact | None = None) -> Iterator[Setting]:
    for item in fields(schema):
        if is_dataclass(item.type):
            yield from settings_of(item.type, f"{prefix}{item.name}.", item.metadata["impact"])
        else:
            metadata: dict[str, Any] = {"impact": impact, **item.metadata}
            yield Setting(prefix + item.name, item.type, **metadata)
