import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scripts.config_reference import render
from tests.support import ROOT
from xbench import UserError, load_config, override, resolve
from xbench.config import dump_config


def test_recipes_extend_one_another_and_overrides_win(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: deit_small\ntrain: {epochs: 100}\noptim: {lr: 3e-4}\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\ntrain.global_batch: 64\nmodel:\n  args: {depth: 2}\n")
    config = load_config(tmp_path / "mine.yaml", ["train.epochs=7", "model.args.qkv_bias=false"])
    assert (config.train.epochs, config.train.global_batch, config.optim.lr) == (7, 64, 3e-4)
    assert (config.augment.repeats, config.model.args) == (3, {"depth": 2, "qkv_bias": False})


def test_another_model_does_not_inherit_the_old_ones_arguments():
    assert load_config().model.args
    assert load_config(None, ["model.args.layers=[1,1,1,1]", "model.name=resnet18"]).model.args == {"layers": [1] * 4}


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("train.epoch=3", "did you mean train.epochs"),
        ("lr=0.1", "did you mean optim.lr"),
        ("train.batch_size=8", "did you mean train.global_batch"),
        ("train.epochs=ten", "train.epochs must be int"),
        ("train.epochs=0", "train.epochs must be above 0"),
        ("optim.lr=nan", "optim.lr must be above 0"),
        ("augment.mixup=1e308", "augment.mixup must be from 0 to 1e6"),
        ("augment.crop_scale=[1,0.1]", "augment.crop_scale must be [low, high]"),
        ("optim.betas=[0.9", "optim.betas: cannot read"),
        ("device.precision=bf16", "one of auto, fp32"),
        ("optim.lr_reference_batch=null", "needs optim.lr_reference_batch"),
        ("distill.kind=hard", "needs distill.teacher"),
        ("epochs", "key=value"),
    ],
)
def test_a_mistake_names_its_key(item, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(None, [item])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("extends: mine.yaml", "extends itself"),
        ("train: {epoch: 3}", "mine.yaml: unknown key 'train.epoch'"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("- seed", "not a list"),
        ("", "no settings"),
        ("seed: !!python/object/apply:os.getpid []", "cannot be read as YAML"),
        ("model: resnet50\nbatch_size: 8", "timm's args.yaml"),
        ("#" * 2**21, "larger than"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "mine.yaml").write_text(content)
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(tmp_path / "mine.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    (tmp_path / "mine.yaml").write_bytes("data:\r\n  root: données\r\n".encode(encoding))
    assert load_config(tmp_path / "mine.yaml").data.root == "données"


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    st.lists(st.sampled_from(["${", "}", "007", ":", " #", "'", "é", "=", "\\", "no", "1e3"]), min_size=1).map("".join)
)
def test_a_path_stays_as_typed_through_a_stored_config(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("config") / "config.yaml"
    config = load_config(None, [f"data.root={text}"])
    path.write_text(dump_config(config))
    assert config.data.root == text
    assert load_config(path) == config


def test_unset_preprocessing_comes_from_the_model():
    data = resolve(override(load_config("finetune"), ["model.name=resnet18.a1_in1k"])).data
    assert (data.image_size, data.crop_pct, data.interpolation, data.mean) == (
        224,
        0.95,
        "bicubic",
        [0.485, 0.456, 0.406],
    )
    with pytest.raises(UserError, match="did you mean resnet18"):
        resolve(load_config(None, ["model.name=resnt18"]))


def test_the_reference_page_is_in_step_with_the_schema():
    page = (ROOT / "docs" / "config.md").read_text()
    assert page == render(page), "run python scripts/config_reference.py"
