"""What a run has stored is checked when it is read, and a repair deletes nothing that is good."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from tests.rundir.support import QUICK, assert_same_logs, checkpoint, contents, quick
from tests.support import ROOT, assert_same_bits, tiny, train
from xbench import Observer, Run, RunError, UserError, fit, load_config
from xbench.cli import main
from xbench.rundir.identity import recipe_hash
from xbench.rundir.logs import length_through
from xbench.rundir.tensors import read_tensors, write_tensors
from xbench.train.stepper import Stepper

RELEASED = ROOT / "tests" / "train" / "fixtures" / "run-v1"


@pytest.fixture(scope="module")
def other_seed(tmp_path_factory):
    return quick(tmp_path_factory.mktemp("other"), "seed=1", "train.stop_at_step=5").dir


def assert_refused(folder, message, resume=quick):
    before = contents(folder)
    with pytest.raises(UserError, match=message):
        resume(folder)
    assert contents(folder) == before


def resume_released(folder):
    return fit(load_config(folder, [f"run.dir={folder}", "train.stop_at_step=7"]))


class TestForeignFiles:
    def test_another_seeds_checkpoint_even_if_it_is_not_the_newest(self, folder, other_seed):
        shutil.copy(checkpoint(other_seed, 5), checkpoint(folder, 5))
        assert_refused(folder, "step-00000005.safetensors does not belong to this run: another run saved it")
        assert main(["eval", str(checkpoint(folder, 5))]) == 2

    def test_a_renamed_checkpoint(self, folder):
        checkpoint(folder, 10).rename(checkpoint(folder, 16))
        assert_refused(folder, "it holds step 10, so it was renamed")

    def test_a_checkpoint_of_format_1_in_a_newer_run(self, folder):
        shutil.copy(checkpoint(RELEASED, 6), checkpoint(folder, 6))
        assert_refused(folder, "another run saved it")

    def test_weights(self, folder, other_seed):
        shutil.copy(other_seed / "weights.safetensors", folder)
        assert_refused(folder, "weights.safetensors does not belong to this run: another run saved it")
        save_file(load_file(other_seed / "weights.safetensors"), folder / "weights.safetensors")
        with pytest.raises(UserError, match="no xbench run saved it"):
            Run.open(folder).weights()

    def test_a_config_that_is_foreign_or_lost(self, folder, other_seed, capsys):
        shutil.copy(other_seed / "config.yaml", folder)
        for message in ("config.yaml is not the recipe that this run was trained with", "has lost its config.yaml"):
            assert_refused(folder, message)
            for command in (["train", f"run.dir={folder}"], ["eval", str(folder)]):
                assert main(command) == 2 and message in capsys.readouterr().err
            (folder / "config.yaml").unlink(missing_ok=True)
            (folder / "steps.jsonl").write_text("")

    @pytest.mark.parametrize("key", [None, b'xbench"', b"__metadata__"])
    def test_a_flipped_bit_in_the_runs_hash_or_the_headers_key_is_damage(self, folder, key):
        path, signed = checkpoint(folder, 15), key or Run.open(folder).manifest["run_hash"].encode()
        path.write_bytes(path.read_bytes().replace(signed, bytes([signed[0] ^ 1]) + signed[1:]))
        assert quick(folder, "train.stop_at_step=11").legs[-1]["start_step"] == 10

    @pytest.mark.parametrize(
        ("step", "changes", "message"),
        [
            (6, {}, "hold different weights"),
            (8, {"step": 8}, "never reached step 8"),
            (6, {"classes": ["cat", "dog"]}, "for other classes"),
            (5, {}, "it was renamed"),
        ],
    )
    def test_in_format_1(self, tmp_path, step, changes, message):
        folder = shutil.copytree(RELEASED, tmp_path / "run")
        tensors, header = read_tensors(checkpoint(folder, 6))
        tensors["model/head.bias"] += 1
        write_tensors(checkpoint(folder, step), tensors, header | changes)
        assert_refused(folder, message, resume_released)

    def test_an_edited_config_in_format_1(self, tmp_path):
        config = shutil.copytree(RELEASED, tmp_path / "run") / "config.yaml"
        config.write_text(config.read_text().replace("seed: 0", "seed: 1"))
        assert_refused(config.parent, "is not the recipe", resume_released)


def test_weights_of_format_1_that_a_kill_left_ahead_of_the_checkpoint_stay_the_runs_own(tmp_path):
    class Dying(Observer):
        def before_step(self, step):
            raise KeyboardInterrupt

    folder = shutil.copytree(RELEASED, tmp_path / "run")
    tensors, header = read_tensors(folder / "weights.safetensors")
    write_tensors(folder / "weights.safetensors", tensors, header | {"step": 7})
    with (folder / "steps.jsonl").open("a") as log:
        log.write('{"step": 7}\n')
    with pytest.raises(KeyboardInterrupt):
        fit(load_config(folder, [f"run.dir={folder}", "train.stop_at_step=7"]), observers=[Dying()])
    assert resume_released(folder).status == "stopped"


def test_a_run_of_format_1_whose_script_gave_ints_for_floats_resumes(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    config, manifest = load_config(folder), json.loads((folder / "manifest.json").read_text())
    scripts = replace(config, augment=replace(config.augment, vflip=0), distill=replace(config.distill, tau=1))
    (folder / "manifest.json").write_text(json.dumps(manifest | {"recipe_hash": recipe_hash(scripts)}))
    assert resume_released(folder).status == "stopped"


def test_a_manifest_that_is_behind_the_last_checkpoint_and_lacks_a_setting(folder, straight):
    for name in ("steps.jsonl", "evals.jsonl", checkpoint("", 18)):
        shutil.copy(straight.dir / name, folder / name)
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["legs"][0]["execution"]["data.max_pixels"]
    (folder / "manifest.json").write_text(json.dumps(manifest | {"best_step": None}))
    assert quick(folder).manifest["best_step"] == straight.manifest["best_step"]


def test_equal_runs_have_equal_checksums(folder, straight):
    def checksum(run):
        with safe_open(checkpoint(run.dir, 18), "pt") as file:
            return file.metadata()["checksum"]

    assert checksum(quick(folder)) == checksum(straight)


class TestLogs:
    @pytest.mark.parametrize(
        ("name", "old", "new"),
        [
            ("steps.jsonl", rb'"step": 12,', b'"step": 92,'),
            ("steps.jsonl", rb'\{"step": 4,.*\n', b""),
            ("evals.jsonl", rb'"count":', b'"count";'),
        ],
        ids=["a wrong step", "a gap", "not JSON"],
    )
    def test_a_resume_names_an_altered_log_and_keeps_its_lines(self, folder, straight, capsys, name, old, new):
        def spoilt(path):
            return re.sub(old, new, path.read_bytes(), count=1)

        (folder / name).write_bytes(spoilt(folder / name))
        with (folder / "steps.jsonl").open("ab") as log:  # as after a kill
            log.write((straight.dir / "steps.jsonl").read_bytes().splitlines(keepends=True)[15] + b'{"step": 1')
        assert Run.open(folder).altered_logs() == [name]
        fit(tiny(*QUICK, f"run.dir={folder}"))
        assert f"warning: {folder / name} is not as the run wrote it" in capsys.readouterr().out
        assert (folder / name).read_bytes() == spoilt(straight.dir / name)
        assert Run.open(folder).altered_logs() == [name]

    def test_damage_after_the_checkpoint_that_is_used_is_gone_with_the_rewind(self, folder, straight, capsys):
        log = folder / "steps.jsonl"
        log.write_bytes(log.read_bytes().replace(b'"step": 13', b'"step": 3'))
        checkpoint(folder, 15).unlink()
        fit(tiny(*QUICK, f"run.dir={folder}"))
        assert "step-00000015.safetensors is gone; using step-00000010" in capsys.readouterr().out
        assert_same_logs(folder, straight.dir)
        assert Run.open(folder).altered_logs() == []

    def test_a_gap_in_format_1(self, tmp_path, capsys):
        log = shutil.copytree(RELEASED, tmp_path / "run") / "steps.jsonl"
        assert Run.open(log.parent).altered_logs() == []
        log.write_bytes(re.sub(rb'\{"step": 2,.*\n', b"", log.read_bytes()))
        assert Run.open(log.parent).altered_logs() == ["steps.jsonl"]
        resume_released(log.parent)
        assert "is not as the run wrote it" in capsys.readouterr().out
        assert [line["step"] for line in Run.open(log.parent).steps] == [1, 3, 4, 5, 6, 7]

    def test_no_wrong_step_makes_a_rewind_drop_a_good_line_or_keep_a_late_one(self, tmp_path):
        log = tmp_path / "steps.jsonl"
        for spoilt in range(8):
            for wrong in (0, 1, 4, 6, 9):
                steps = [wrong if index == spoilt else index + 1 for index in range(8)]
                log.write_text("".join(f'{{"step": {step}}}\n' for step in steps))
                kept = log.read_bytes()[: length_through(log, 5)].count(b"\n")
                assert {*range(kept)} - {spoilt} == {*range(5)} - {spoilt}, steps


class TestLostWeights:
    def test_readers_take_them_from_the_checkpoint(self, folder, tmp_path):
        weights, averaged = (load_file(folder / name) for name in ("weights.safetensors", "weights_ema.safetensors"))
        (folder / "weights.safetensors").unlink()
        (folder / "weights_ema.safetensors").unlink()  # load_file keeps it mapped
        (folder / "weights_ema.safetensors").write_bytes(b"junk")
        torch.testing.assert_close(Run.open(folder).weights(), weights, rtol=0, atol=0)
        assert main(["eval", str(folder), "data.workers=0"]) == 0
        assert main(["export", str(folder), "--ema", "-o", str(tmp_path / "out")]) == 0
        torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), averaged, rtol=0, atol=0)

    def test_an_older_checkpoint_does_not_pass_for_the_last(self, folder):
        (folder / "weights.safetensors").unlink()
        checkpoint(folder, 15).unlink()
        with pytest.raises(UserError, match=r"no sound checkpoint of step 15.*the older .*step-00000010"):
            Run.open(folder).weights()

    def test_training_writes_them_again_even_with_no_step_to_take(self, folder, straight, tmp_path):
        finished = shutil.copytree(straight.dir, tmp_path / "finished")
        for path in (folder / "weights.safetensors", finished / "weights.safetensors"):
            before = load_file(path)
            path.unlink()
            quick(path.parent, "train.stop_at_step=15")
            torch.testing.assert_close(load_file(path), before, rtol=0, atol=0)


def entries(content, keys=()):
    """The keys that lead to each entry, except into the mappings whose keys are free."""
    for key, value in content.items() if isinstance(content, dict) else enumerate(content[:1]):
        yield *keys, key
        if isinstance(value, dict | list) and key not in ("execution", "versions", "environment", "device"):
            yield from entries(value, (*keys, key))


@pytest.mark.parametrize("released", [False, True])
def test_a_manifest_that_lacks_an_entry_or_has_a_wrong_one_is_refused_or_works(folder, tmp_path, capsys, released):
    folder = shutil.copytree(RELEASED, tmp_path / "old") if released else folder
    text = (folder / "manifest.json").read_text()
    for *parents, key in entries(json.loads(text)):
        for wrong in ("missing", [[]]) if isinstance(key, str) else ([[]],):
            manifest = holder = json.loads(text)
            for parent in parents:
                holder = holder[parent]
            holder[key] = wrong
            if wrong == "missing":
                del holder[key]
            (folder / "manifest.json").write_text(json.dumps(manifest))
            try:
                run = Run.open(folder)
            except UserError as error:
                assert "manifest.json is not a readable xbench manifest" in str(error)
            else:
                assert run.weights() and run.metrics and run.altered_logs() == [] and run.seconds, (parents, key)


def test_a_home_that_does_not_exist(capsys):
    for command in (["train", "run.dir=~nouser/x"], ["eval", "~nouser/x"], ["export", "~nouser/x", "-o", "out"]):
        assert main(command) == 2 and "~nouser" in capsys.readouterr().err


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3 * 28 * 28, 10)
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("other", torch.zeros(2))

    def forward(self, images):
        return self.head(images.flatten(1)) * self.mask.exp().sum()


def test_a_constant_infinity_is_saved(tmp_path):
    ema = "train.ema_decay=0.9"
    train(tmp_path / "resumed", ema, "train.stop_at_step=1", model=Masked)
    resumed = train(tmp_path / "resumed", ema, "train.stop_at_step=2", model=Masked)
    assert resumed.weights()["mask"].tolist() == [0, -torch.inf]
    assert_same_bits(resumed, train(tmp_path / "straight", ema, "train.stop_at_step=2", model=Masked))


@pytest.mark.parametrize(("name", "entry", "value"), [("mask", 1, "nan"), ("mask", 0, "-inf"), ("other", 0, "inf")])
def test_a_value_that_has_become_not_finite_is_not_saved(tmp_path, monkeypatch, name, entry, value):
    def spoiling(self, batch, lr):
        result = step(self, batch, lr)
        self.model.get_buffer(name)[entry] = float(value)
        return result

    step = Stepper.__call__
    monkeypatch.setattr(Stepper, "__call__", spoiling)
    with pytest.raises(RunError, match=f"model/{name} is not finite after step 1"):
        train(tmp_path, "train.stop_at_step=1", model=Masked)
