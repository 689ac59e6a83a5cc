"""Deciding which of a trained model's outputs stands for which class of the data, and saying so where it is a guess."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from xbench.data import Source
from xbench.data.sources.class_names import possible_labels
from xbench.data.sources.dataset import numbered
from xbench.data.sources.index import natural_key
from xbench.data.sources.items import ItemSource
from xbench.errors import UserError
from xbench.model.trained import Trained
from xbench.tasks.classify import Classify
from xbench.train.parts import Parts
from xbench.train.scores import Scores
from xbench.words import counted, first_few

_TRY_ANOTHER_ORDER = (
    "the classes may be in another order than the model's outputs. "
    "List them in the model's order in a file, and give it as data.class_map"
)
_CHECK_THE_MAP = "the lines of data.class_map may be in another order than the model's outputs"
_TRY_OTHER_NAMES = (
    "the weights may have been trained on other classes or in another order, since their file names none. "
    "Save them with timm's save_for_hf and their label_names, and give model.name=local-dir:FOLDER"
)


@dataclass(frozen=True)
class Pairing:
    """What to tell the user of how classes met outputs."""

    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    if_near_chance: str = ""  # the likely cause and its fix; empty where the weights themselves name the classes

    def doubts_about(self, scores: Scores) -> list[str]:
        if not (self.if_near_chance and isinstance(scores.task, Classify) and scores.task.outputs > 1):
            return []
        labels, ranks = scores.scored.scores["labels"], scores.scored.scores["ranks"]
        present = len(np.unique(labels))
        top1, chance = 100 * (ranks == 0).mean(), 100 / (present if present > 1 else scores.task.outputs)
        margin = min(max(chance, 2), 10)  # a wrong order still gets a few classes right
        if top1 > chance + margin:
            return []
        return [f"top-1 is {top1:.2f}%, near or below chance ({chance:.2f}%): {self.if_near_chance}"]


def pair_with_outputs(source: Source, trained: Trained, parts: Parts) -> Pairing:
    """Make the labels of `source` count through the model's outputs."""
    if isinstance(source, ItemSource):
        return Pairing()
    if parts.val_set is None and trained.config.data.class_map:
        return _through_class_map(source, trained)
    if (parts.val_set is None and parts.model is None) or (_has_names(trained) and source.named):
        return _by_name_or_position(source, trained, from_root=parts.val_set is None)
    # A script's labels are its model's outputs, unless both sides have names.
    if trained.classes and not source.named:
        source.use_classes(trained.classes)
    if source.named and parts.task is None:
        return _by_position(source, trained, from_root=parts.val_set is None)
    return Pairing()


def _has_names(trained: Trained) -> bool:
    return trained.classes is not None and trained.classes != numbered(len(trained.classes))


def _by_name_or_position(source: Source, trained: Trained, *, from_root: bool) -> Pairing:
    own, known = source.classes, trained.classes or ()
    if source.named and known and all(possible_labels(own, known)):
        return _by_name(source, trained)
    source.use_classes(trained.classes_for(own))  # which refuses what fits neither by name nor in number
    if known and not _has_names(trained):  # numbers on both sides, as in training
        return Pairing()
    return _by_position(source, trained, from_root=from_root)


def _by_name(source: Source, trained: Trained) -> Pairing:
    assert trained.classes
    source.use_classes(trained.classes)
    if not trained.presumes_classes:
        return Pairing()
    if trained.outputs:
        return Pairing(if_near_chance=_TRY_OTHER_NAMES)
    note = "the classes meet the outputs by the label_names in the module's pretrained_cfg"
    return Pairing([note], if_near_chance="if the module has been trained on other classes, update its label_names")


def _by_position(source: Source, trained: Trained, *, from_root: bool) -> Pairing:
    classes, warnings = list(source.classes), []
    if not source.named:
        note = "the data's labels are bare numbers, so each is taken as the position of its output"
        return Pairing([note], if_near_chance="the labels may count in another order than the model's outputs")
    note = f"the classes meet the outputs by position, in the order {first_few(classes)}"
    if not _has_names(trained):
        note = f"the weights name no classes, so {note}"
    else:
        warnings.append(
            f"no class of the data has the name of one of the model's ({first_few(trained.classes or ())}), "
            "so the score is right only if both are in the same order"
        )
    if not from_root:
        return Pairing([note], warnings, "the data set may number its classes otherwise than the model's outputs")
    if classes == sorted(classes, key=natural_key) and classes != sorted(classes):
        warnings.append(_two_orders(classes))
    return Pairing([note], warnings, _TRY_ANOTHER_ORDER)


def _two_orders(classes: list[str]) -> str:
    label, ours, theirs = next(
        (label, ours, theirs)
        for label, (ours, theirs) in enumerate(zip(classes, sorted(classes), strict=True))
        if ours != theirs
    )
    return (
        f"output {label} is taken as {ours!r}, as timm and xbench sort classes, but torchvision and DeiT would make "
        f"it {theirs!r}. If one of those trained the weights, give their order as data.class_map. Among the class "
        "folders, `ls -d -- */ | tr -d / | LC_ALL=C sort > ../classes.txt` writes it"
    )


def _through_class_map(source: Source, trained: Trained) -> Pairing:
    """The source was opened with the map, which therefore is its `classes`."""
    listed, known = source.classes, trained.classes or []
    possible = possible_labels(listed, known)
    if not (_has_names(trained) or (source.named and all(possible))):  # folders may really be called 0, 1, 2
        note = "the weights name no classes, so the lines of data.class_map meet the outputs by position"
        return Pairing([note], if_near_chance=_CHECK_THE_MAP)
    moved = _first_moved(listed, known)
    covers_the_outputs = len(listed) == len(known)
    if all(possible) and covers_the_outputs and not moved:
        return Pairing(if_near_chance=_TRY_OTHER_NAMES if trained.presumes_classes else "")
    if moved and covers_the_outputs and trained.presumes_classes:
        raise UserError(
            f"data.class_map has {moved}, and the weights do not say which order they were trained in. If it was the "
            "usual one, unset data.class_map and name the data's classes as the model's. If it was the map's, save "
            "them with timm's save_for_hf and its lines as label_names, and give model.name=local-dir:FOLDER"
        )
    own = source.adopt_class_names()
    unknown = [name for name, labels in zip(own, possible_labels(own, known), strict=True) if not labels]
    if not unknown:
        pairing = _by_name(source, trained)
        if not moved:
            return pairing
        text = f"the classes meet the outputs by name, not in the order of data.class_map, which has {moved}"
        if trained.presumes_classes:
            return replace(pairing, warnings=[f"{text}. That is wrong if the weights were trained in the map's order"])
        return replace(pairing, notes=[text])
    if moved or not (covers_the_outputs or trained.presumes_classes):
        misfit = moved or f"{counted(len(listed), 'line')} for the model's {counted(len(known), 'class', 'classes')}"
        raise UserError(
            f"the model has no class {unknown[0]!r}, and data.class_map cannot stand for its outputs, since it has "
            f"{misfit}. Use the model's names ({first_few(known)}), or give one line for each of them, in that order"
        )
    label = listed.index(unknown[0])
    warning = f"the model has no class {unknown[0]!r}, so the lines of data.class_map meet the outputs by position" + (
        f", and that one is taken as another name for {known[label]!r}" if label < len(known) else ""
    )
    return Pairing(warnings=[warning], if_near_chance=_CHECK_THE_MAP)


def _first_moved(listed: Sequence[str], known: Sequence[str]) -> str | None:
    """Describes the first line that names one of the model's classes, in any case, but not at its place."""
    possible = possible_labels([name.casefold() for name in listed], [name.casefold() for name in known])
    for label, (name, labels) in enumerate(zip(listed, possible, strict=True)):
        if labels and label not in labels:
            return f"{name!r} as label {label}, where the model has it as {labels[0]}"
    return None
