"""A teacher, and the weights that a run starts from, are compared by content."""

import json
import shutil

import pytest

from tests.support import tiny, train
from xbench import Run, UserError
from xbench.compare.diff import diff
from xbench.compare.groups import experiments_differ_in, score_runs
from xbench.compare.report.series import sort_into_series

SMALL = ("model.args.depth=1", "train.global_batch=8", "schedule.warmup_steps=0", "optim.lr=0.05")


@pytest.fixture(scope="module")
def students(tmp_path_factory):
    """Of one teacher, of its copy, and of the teacher after it has trained further."""
    folder = tmp_path_factory.mktemp("students")
    model = tiny(*SMALL).model
    distil = ("distill.kind=soft", f"distill.teacher={model.name}", f"distill.teacher_args={json.dumps(model.args)}")

    def student(name, teacher, *more):
        where = f"distill.teacher_checkpoint={folder / teacher}"
        return train(folder / name, *SMALL, *distil, where, "train.stop_at_step=2", *more)

    train(folder / "teacher", *SMALL, "train.stop_at_step=1")
    shutil.copytree(folder / "teacher", folder / "copy")
    runs = {"first": student("first", "teacher"), "of the copy": student("second", "copy")}
    train(folder / "teacher", *SMALL, "train.stop_at_step=9")
    return runs | {"later": student("third", "teacher")}


def as_finished_seed(run, folder, seed, *, hashed=True):
    """A stand-in for another seed of the run, evaluated and finished."""
    shutil.copytree(run.dir, folder)
    checksums = ("logs", "recipe_checksum", "run_hash", "run_hash_after_step")
    manifest = {key: value for key, value in run.manifest.items() if key not in checksums}
    manifest |= {"status": "finished"} | ({} if hashed else {"teacher_weights_hash": None})
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "config.yaml").write_text((folder / "config.yaml").read_text().replace("seed: 0", f"seed: {seed}"))
    (folder / "evals.jsonl").write_text('{"step": 2, "top1": 50}\n')
    return Run.open(folder)


def test_a_teacher_that_trained_further_is_the_cause(students, tmp_path):
    result = diff(students["first"], students["later"])
    assert [finding.title for finding in result.findings] == ["teacher's weights"]
    assert "Most likely to matter: teacher's weights" in result.verdict
    unhashed = as_finished_seed(students["first"], tmp_path / "old", 0, hashed=False)
    assert "The teacher may have changed" in diff(unhashed, students["later"]).verdict


def test_the_same_teacher_at_another_path_is_no_difference(students):
    result = diff(students["first"], students["of the copy"])
    assert result.agree and [finding.why for finding in result.findings] == ["both held the same weights"]


def test_the_same_starting_weights_at_another_path_are_no_difference(students, tmp_path):
    sources = students["first"].dir, students["of the copy"].dir
    runs = [train(tmp_path / path.name, *SMALL, "train.stop_at_step=1", f"model.checkpoint={path}") for path in sources]
    assert diff(*runs).agree and experiments_differ_in(*runs) == []


def test_only_students_of_one_teacher_are_pooled(students, tmp_path):
    first, moved, later = (as_finished_seed(run, tmp_path / str(n), n) for n, run in enumerate(students.values(), 1))
    unhashed = as_finished_seed(students["first"], tmp_path / "old", 0, hashed=False)
    assert len(score_runs("", [first, moved]).values) == len(score_runs("", [unhashed, first]).values) == 2
    with pytest.raises(UserError, match="differ in the teacher's weights"):
        score_runs("", [unhashed, first, later])
    assert [len(series.runs) for series in sort_into_series([first, moved, later])] == [2, 1]
