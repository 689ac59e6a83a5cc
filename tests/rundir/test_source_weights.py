"""A teacher, and the weights that a run starts from, are known by their content."""

import json
import os
import shutil

import pytest

from tests.rundir.support import checkpoint, contents
from tests.support import assert_same_bits, start_world, tiny, train
from xbench import UserError, fit
from xbench.rundir.identity import differences, identity

SMALL = ("model.args={depth: 1, patch_size: 14, embed_dim: 8, num_heads: 1}", "augment.policy=null")


def student(folder, teacher, steps):
    config = tiny(*SMALL)
    taught = ("distill.kind=soft", f"distill.teacher={config.model.name}", f"distill.teacher_args={config.model.args}")
    return train(folder, *SMALL, *taught, f"distill.teacher_checkpoint={teacher}", f"train.stop_at_step={steps}")


def unlike(*runs):
    return differences(*(identity(run.config, run.manifest["data"], {}, run.manifest) for run in runs))


def test_a_teacher_may_move_but_not_change(folder, straight, tmp_path):
    reference = student(tmp_path / "reference", folder, 3)
    student(tmp_path / "student", folder, 1)
    moved = folder.rename(tmp_path / "moved")
    student(tmp_path / "student", moved, 2)

    shutil.copytree(straight.dir, moved, dirs_exist_ok=True)  # the same teacher, three steps further
    before = contents(tmp_path / "student")
    with pytest.raises(UserError, match=f"trained with another teacher: distill.teacher_checkpoint={moved} has"):
        student(tmp_path / "student", moved, 3)
    assert contents(tmp_path / "student") == before

    resumed = student(tmp_path / "student", checkpoint(moved, 15), 3)  # as the message advises
    assert_same_bits(resumed, reference)
    assert unlike(resumed, reference) == ""
    assert unlike(resumed, student(tmp_path / "later", moved, 1)).startswith("\n  the teacher's weights: ")


def learn_from_this_machines_teacher(folder):
    os.chdir(folder / os.environ["RANK"])
    student(folder / "student", "teacher", 1)


def test_ranks_with_different_teachers_are_refused(stopped_once, straight, tmp_path):
    for rank, teacher in enumerate((stopped_once, straight)):
        shutil.copytree(teacher.dir, tmp_path / str(rank) / "teacher")
    for rank in start_world(2, learn_from_this_machines_teacher, tmp_path):
        with pytest.raises(UserError, match="rank 0 and rank 1 have different teachers"):
            rank.result()


def test_the_starting_weights_may_move_and_a_change_is_named(folder, straight, tmp_path, capsys):
    def tune(start, steps):
        fit(tiny(*SMALL, f"model.checkpoint={start}", f"train.stop_at_step={steps}", f"run.dir={tmp_path / 'tuned'}"))
        return capsys.readouterr().out

    tune(folder, 1)
    moved = folder.rename(tmp_path / "moved")
    assert "has changed" not in tune(moved, 2)
    with pytest.raises(UserError, match=f"started from other weights .* set model.checkpoint={moved}"):
        tune(straight.dir, 3)
    shutil.copytree(straight.dir, moved, dirs_exist_ok=True)
    assert f"warning: model.checkpoint={moved} has changed" in tune(moved, 3)


def test_a_run_without_a_hash_of_its_teacher_resumes_and_gains_one(folder, tmp_path):
    run = student(tmp_path / "student", folder, 1)
    older = {key: value for key, value in run.manifest.items() if key != "teacher_weights_hash"}
    (run.dir / "manifest.json").write_text(json.dumps(older))
    assert student(run.dir, folder, 2).manifest["teacher_weights_hash"] == run.manifest["teacher_weights_hash"]
