"""What to call each of a model's outputs."""

from dataclasses import dataclass, field

from timm.data import ImageNetInfo, infer_imagenet_subset

from xbench.config.paths import expand_home
from xbench.data.sources.class_map import read_class_map
from xbench.data.sources.dataset import numbered
from xbench.errors import UserError
from xbench.model.trained import Trained
from xbench.words import counted, first_few


@dataclass(frozen=True)
class OutputNames:
    names: list[str]
    note: str = ""  # for the user
    descriptions: dict[str, str] = field(default_factory=dict)  # by name, for ImageNet's synsets


def output_names(trained: Trained, class_map: str | None) -> OutputNames:
    """The `class_map` names outputs that have no names, only numbers, or only ImageNet's synsets."""
    outputs, known = trained.outputs, (trained.classes or [])[: trained.outputs]
    subset = infer_imagenet_subset({"num_classes": outputs})
    imagenet = ImageNetInfo(subset) if subset and known == ImageNetInfo(subset).label_names() else None
    if class_map:
        has_own_names = not imagenet and known != numbered(len(known))
        known = _from_class_map(class_map, known, outputs, has_own_names=has_own_names)
    elif imagenet:
        are = f"are presumed, from the {outputs:,} outputs, to be" if trained.presumes_classes else "are"
        note = f"the classes {are} ImageNet's synsets; --json describes them, and data.class_map gives other names"
        return OutputNames(known, note, {name: imagenet.label_name_to_description(name) for name in known})
    if len(known) == outputs:
        return OutputNames(known)
    if not known:
        note = "the model does not name its outputs, so they are numbered from 0; data.class_map names them"
        return OutputNames(numbered(outputs), note)
    spare = [f"output {number}" for number in range(len(known), outputs)]  # a bare number could be a class's name
    classes = counted(len(known), "class", "classes")
    return OutputNames(known + spare, f"the model has {outputs} outputs for {classes}; the rest are {first_few(spare)}")


def _from_class_map(class_map: str, known: list[str], outputs: int, *, has_own_names: bool) -> list[str]:
    listed = list(read_class_map(expand_home(class_map, "data.class_map")))
    if has_own_names and not set(listed) <= set(known):
        raise UserError(f"the model already names its classes ({first_few(known)}); leave out data.class_map")
    if has_own_names:
        return known
    if len(listed) not in (outputs, len(known)):
        raise UserError(
            f"data.class_map has {counted(len(listed), 'name')}, but the model has {counted(outputs, 'output')}. "
            "List one name for each, in the model's order"
        )
    return listed
