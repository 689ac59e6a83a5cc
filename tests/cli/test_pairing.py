"""How `eval` pairs classes with outputs. Each model gives one answer to everything, so the right score is known."""

import io
import json
import re
import subprocess
import tarfile

import pytest
import timm
import torch
from timm.data import ImageNetInfo
from timm.models._hub import save_for_hf
from torchvision.datasets import ImageFolder

import xbench
from tests.data.support import encoded, picture
from tests.support import train
from xbench.cli import main
from xbench.data import Source

SYNSETS = ImageNetInfo().label_names()
HERE = ("device.backend=cpu", "data.workers=0", "data.image_size=32")
JPEG = encoded(picture(0))


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folders(tmp_path):
    """The first gets 3 images and each other one 1."""

    def write(*names, split="val"):
        for name, count in zip(names, [3] + [1] * len(names), strict=False):
            (tmp_path / "data" / split / name).mkdir(parents=True)
            for number in range(count):
                (tmp_path / "data" / split / name / f"{number}.jpg").write_bytes(JPEG)

    return write


@pytest.fixture
def evaluate(tmp_path, capsys):
    """Gives the top-1, or None for a refusal; and what was said."""

    def run(*arguments, class_map=None):
        if class_map:
            (tmp_path / "map.txt").write_text("\n".join(class_map))
        settings = ["data.class_map=map.txt"] if class_map else []
        status = main(["eval", *map(str, arguments), "data.root=data", *HERE, *settings, "--json"])
        printed = capsys.readouterr()
        assert status in (0, 2)
        said = "".join(re.findall(r"^(?:note|warning|xbench: error): .*\n", printed.err, re.MULTILINE))
        return None if status else json.loads(printed.out)["top1"], said

    return run


def always(label, outputs):
    model = timm.create_model("test_resnet", num_classes=outputs).requires_grad_(False)
    model.fc.weight.zero_()
    model.fc.bias.zero_()[label] = 10
    return model


def unnamed(label, outputs):
    torch.save({"model": always(label, outputs).state_dict()}, "weights.pth")
    return "weights.pth", "model.name=test_resnet"


def named(answer, names, outputs=None):
    model = always(names.index(answer), outputs or len(names))
    save_for_hf(model, "export", {"label_names": list(names)}, safe_serialization=True)
    return "model.name=local-dir:export", "model.pretrained=true"


@pytest.mark.parametrize(
    ("names", "class_map", "top1", "said"),
    [
        (["red", "blue"], None, 75, ""),
        (["red", "blue"], ["blue", "green", "red"], 75, ""),
        (["red", "blue"], ["red", "blue"], 75, "note: .*by name, not in the order of data.class_map"),
        (["red", "blue"], ["red", "spare", "blue"], 75, "note: .*by name"),
        (["rouge", "bleu"], ["bleu", "vert", "rouge"], 75, "warning: .*'bleu'.*another name for 'blue'"),
        (["rouge", "blue"], ["blue", "green", "rouge"], 75, "warning: .*'rouge'.*another name for 'red'"),
        (["rouge", "bleu"], ["rouge", "bleu"], None, ".*2 lines for the model's 3 classes"),
        (["rouge", "blue"], ["rouge", "green", "blue"], None, ".*'blue' as label 2, where the model has it as 0"),
        (["Red", "Blue"], ["Red", "Green", "Blue"], None, ".*'Red' as label 0"),
        (["rouge", "bleu", "vert"], None, None, ".*none is known to be the class 'bleu'"),
    ],
)
def test_a_class_map_never_moves_the_names_that_weights_have(folders, evaluate, names, class_map, top1, said):
    folders(*names)
    score, printed = evaluate(*named("red", ["blue", "green", "red"]), class_map=class_map)
    assert score == top1
    assert re.match(said, printed) if said else printed == ""


def test_a_class_map_names_numbered_data(tmp_path, evaluate):
    (tmp_path / "data").mkdir()
    with tarfile.open("data/val.tar", "w") as tar:
        for key, label in enumerate([0, 0, 0, 1]):
            for suffix, content in (("jpg", JPEG), ("cls", b"%d" % label)):
                member = tarfile.TarInfo(f"{key}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    assert evaluate(*named("red", ["blue", "green", "red"]), class_map=["red", "blue"])[0] == 75
    assert evaluate(*unnamed(0, 2)) == (
        75,
        "note: the data's labels are bare numbers, so each is taken as the position of its output\n",
    )


def test_imagenets_synsets_count_as_names(folders, evaluate):
    subset = [SYNSETS[500], SYNSETS[3]]
    folders(*subset)
    weights = unnamed(500, 1000)
    assert evaluate(*weights, class_map=[f"{synset} some words" for synset in SYNSETS]) == (75, "")
    top1, said = evaluate(*weights, class_map=subset)
    assert top1 == 75 and said.startswith("warning: the classes meet the outputs by name")
    top1, said = evaluate(*weights, class_map=SYNSETS[::-1])  # the file may have been trained in either order
    assert top1 is None and "label_names" in said
    assert evaluate(*named(subset[0], subset, outputs=1000), class_map=subset) == (75, "")  # the advice works


def test_a_head_of_1000_that_was_trained_on_a_few_other_classes(folders, evaluate):
    folders("dog", "cat")
    assert evaluate(*unnamed(1, 1000), class_map=["cat", "dog"])[0] == 75


def test_folders_that_are_no_synsets_get_a_warning(folders, evaluate):
    folders(*(f"{number:04d}" for number in range(1000)))
    top1, said = evaluate(*unnamed(0, 1000), "train.micro_batch=500")
    assert top1 == pytest.approx(100 * 3 / 1002)
    assert "by position" in said and "warning: no class of the data has the name" in said


def test_position_is_said_and_chance_is_doubted(folders, evaluate):
    folders("b", "a")
    top1, said = evaluate(*unnamed(1, 2))
    assert top1 == 75 and re.fullmatch(r"note: .*by position, in the order 'a', 'b'\n", said)
    assert "warning: top-1 is 25.00%, near or below chance (50.00%)" in evaluate(*unnamed(0, 2))[1]


def test_the_advice_on_torchvisions_order_works(folders, evaluate):
    folders("a-b", "a", "Z z", "2", "10", "-x")
    weights = unnamed(ImageFolder("data/val").class_to_idx["a-b"], 6)
    top1, said = evaluate(*weights)
    assert top1 == 100 / 8
    subprocess.run(re.search("torchvision.*`(.*)`", said)[1], shell=True, cwd="data/val", check=True)
    assert evaluate(*weights, "data.class_map=data/classes.txt")[0] == 300 / 8


def test_a_module_from_an_export_has_names(folders):
    folders("red", "blue")
    named("red", ["red", "green", "blue"])
    model, config = timm.create_model("local-dir:export", pretrained=True), xbench.override(xbench.Config(), HERE)
    assert xbench.evaluate(config, model=model, val_set=ImageFolder("data/val")).line["top1"] == 75


def test_a_runs_reduction_and_the_datas_notes_are_told(tmp_path, folders, evaluate, monkeypatch):
    folders("red", "blue", split="train")
    folders("red", "blue")
    settings = ("data.root=data", "data.image_size=32", "train.global_batch=4", "train.epochs=6", "data.max_side=40")
    run = train(tmp_path / "run", *settings)
    assert evaluate(run.dir) == (run.evals[-1]["top1"], "")
    monkeypatch.setattr(Source, "notes", ("2 rows were left out",))
    note, warning = evaluate(run.dir, "data.max_side=null")[1].splitlines()
    assert note == "note: 2 rows were left out"
    assert warning.startswith("warning:") and warning.endswith("set data.max_side=40")
