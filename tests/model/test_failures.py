"""A model that fails is reported with a reason, even if its own error has no text."""

import pytest
import timm
from torch import nn

from tests.support import train
from xbench import UserError
from xbench.cli import main
from xbench.errors import reason_of


class OnlyAt28(nn.Linear):
    def __init__(self):
        super().__init__(28, 10)

    def forward(self, x):
        if x.shape[-1] != 28:
            raise ValueError
        return super().forward(x.mean((1, 2)))


def test_a_size_that_timm_refuses_without_a_word(tmp_path, capsys):
    assert main(["train", "model.name=eca_halonext26ts", "data.image_size=128", f"run.dir={tmp_path}"]) == 2
    message = capsys.readouterr().err
    assert "AssertionError in HaloAttn.forward, at `_assert(H % self.block_size == 0" in message


def test_a_bare_assert_while_timm_builds_the_model(tmp_path):
    with pytest.raises(
        UserError, match=r"cannot build test_resnet .*: AssertionError in ResNet\.__init__, at `assert "
    ):
        train(tmp_path, "model.name=test_resnet", "model.args.output_stride=5")


def test_a_download_that_fails_without_a_word(tmp_path, monkeypatch):
    def download(*args, **kwargs):
        raise TimeoutError

    monkeypatch.setattr(timm, "create_model", download)
    with pytest.raises(UserError, match=r"cannot load test_vit: TimeoutError in .*download, at `raise TimeoutError`"):
        train(tmp_path, "model.name=test_vit", "model.pretrained=true")


@pytest.mark.parametrize("key", ["data.image_size", "data.eval_size"])
def test_an_own_model_that_refuses_a_size_without_a_word(tmp_path, key):
    with pytest.raises(UserError, match=f"{key}=14: ValueError in OnlyAt28.forward, at `raise ValueError`"):
        train(tmp_path, f"{key}=14", model=OnlyAt28)


def test_the_reason_is_the_text_if_there_is_one_and_at_least_the_type():
    assert [reason_of(ValueError("too wide")), reason_of(ValueError(" "))] == ["too wide", "ValueError"]
