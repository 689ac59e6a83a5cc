"""The graphs that 8 devices run, after XLA's partitioner. scripts/xla_collectives.py reads the full-size ones."""

import os
import re

import pytest

from benchmarks.hlo_dump import dump_flags
from scripts.xla_collectives import compile_and_read
from tests.support import DROPOUT, on_xla, tiny

pytestmark = pytest.mark.xla

VIT = ("model.args.depth=1", *DROPOUT)
CONVNEXT = ("model.name=convnext_tiny", "model.args.depths=[1,1,1,1]", "model.args.dims=[8,8,16,16]")
BOTTLENECKS = ("model.args.layers=[1,1,1,1]", "model.args.channels=[32,32,32,32]", "optim.name=sgd")
RESNET, GROUP_NORM = ("model.name=resnet50", *BOTTLENECKS), ("model.name=resnet50_gn", *BOTTLENECKS)
ONE_PASS, THREE_PASSES = ("train.global_batch=32",), ("train.global_batch=48", "train.micro_batch=2")

CASES = {
    "vit": (*VIT, *ONE_PASS),
    "vit, three passes": (*VIT, *THREE_PASSES, "optim.name=lamb", "optim.clip_norm=1"),
    "convnext": (*CONVNEXT, *ONE_PASS),
    "groupnorm": (*GROUP_NORM, *ONE_PASS),
    "resnet": (*RESNET, *ONE_PASS, "model.bn_group=4"),
    "resnet, groups across devices": (*RESNET, *ONE_PASS, "model.bn_group=16"),
    "resnet, groups across devices, three passes": (*RESNET, *THREE_PASSES, "model.bn_group=8"),
}


@pytest.mark.parametrize("case", CASES)
def test_no_activations_are_gathered_and_the_gradients_are_reduced_once(case, tmp_path):
    config = tiny(*CASES[case], "data.image_size=32", "train.ema_decay=0.9", "device.backend=xla")
    flags = f"{os.environ['XLA_FLAGS']} {dump_flags(tmp_path)}"
    found = on_xla(8, compile_and_read, config, tmp_path, XLA_FLAGS=flags)
    assert found.evaluation == []
    assert {collective.kind for collective in found.step} == {"all-reduce"}
    # Beside the gradients: the loss, and what BatchNorm measures. Groups across devices share that as they go.
    statistics = found.batch_norm_channels * (2 + (3 * 4 * 2 if "across" in case else 0))
    assert statistics < found.parameters, "this bound could not tell one reduction from two"
    assert found.parameters < sum(collective.elements for collective in found.step) <= found.parameters + statistics + 1

    update = found.last_graph.path.read_text()
    donated = re.findall(r"(?:may|must)-alias", update.partition("\n")[0])
    assert len(donated) >= found.state_tensors, "the state would be held twice"
