"""A damaged log is named, and never blamed on the run. A long one takes little memory."""

import json
import re
import shutil
import tracemalloc

import pytest

from benchmarks import long_run
from tests.compare.fake_runs import write_run
from tests.data.support import write_folder
from tests.support import train
from xbench import Run
from xbench.cli import main
from xbench.compare.diff import diff
from xbench.compare.groups import score_runs
from xbench.compare.report import render
from xbench.compare.report.series import Series


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A finished run of 12 steps."""
    folder = tmp_path_factory.mktemp("sound")
    for split in ("train", "val"):
        write_folder(folder / split, per_class=2)
    short = ("train.global_batch=8", "train.epochs=12", "train.eval_every=0", "model.args.depth=1")
    return train(folder / "run", *short, f"data.root={folder}").dir


def edited(source, folder, edit, log="steps.jsonl", checksums=True):
    shutil.copytree(source, folder)
    lines = (folder / log).read_text().splitlines(keepends=True)
    (folder / log).write_text("".join(edit(lines)))
    if not checksums:  # as in a run of format 1
        manifest = json.loads((folder / "manifest.json").read_text())
        del manifest["logs"]
        (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def in_line_5(pattern, replacement):
    return lambda lines: [*lines[:4], re.sub(pattern, replacement, lines[4]), *lines[5:]]


def next_digit(match):
    return f"{match[1]}{(int(match[2], 16) + 1) % 10}"


# An edit of steps.jsonl, what is said of it, and how many steps can still be paired.
LINES = {
    "gap": (lambda lines: lines[:4] + lines[5:], "line 5 holds step 6", 11),
    "doubled line": (lambda lines: lines[:5] + lines[4:], "line 6 holds step 5", 12),
    "doubled stretch": (lambda lines: lines[:8] + lines[4:], "line 9 holds step 5", 12),
    "wrong step": (in_line_5('"step": 5', '"step": 9'), "line 5 holds step 9", 11),
    "garbled": (in_line_5('"loss"', "\0\0\0"), "line 5 is garbled", 11),
    "garbled key": (in_line_5('"loss"', '"lose"'), "line 5 is garbled", 11),
    "not a line": (in_line_5(".+", "[5]"), "line 5 is garbled", 11),
    "lost end": (lambda lines: lines[:7], "it is not what the run saved", 7),
}


@pytest.mark.parametrize("name", LINES)
def test_lines_are_paired_by_step_and_the_damage_is_named(sound, tmp_path, name):
    edit, said, common = LINES[name]
    result = diff(sound, edited(sound, tmp_path / "b", edit))
    (finding,) = result.findings
    assert (finding.category, finding.a, finding.b, result.agree) == ("damage", "sound", "damaged", False)
    assert f"in B's, {said}" in finding.why and "a log is damaged" in result.verdict
    assert result.drift.text == f"All {common} common steps have the same data and LR, and identical losses."


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("digit", [r'("loss": )(\d)', r'("lr": \d\.0*)(\d)', r'("batch_hash": ")(\w)'])
def test_one_wrong_digit_is_not_blamed_on_the_run(sound, tmp_path, digit, checksums):
    result = diff(sound, edited(sound, tmp_path / "b", in_line_5(digit, next_digit), checksums=checksums))
    assert ([finding.category for finding in result.findings], result.drift.cause) == (["damage"], None)
    assert "a log is damaged" in result.verdict and "step 5" in result.drift.text and not result.agree


def test_a_line_cut_short_after_the_last_save_is_no_damage(sound, tmp_path):
    assert diff(sound, edited(sound, tmp_path / "b", lambda lines: [*lines, '{"step": 13, "l'])).agree


def test_the_report_names_each_damaged_log(sound, tmp_path):
    folder = edited(sound, tmp_path / "b", LINES["garbled"][0])
    (folder / "timing.jsonl").write_text("?\n")
    page = render([Run.open(folder)])
    for text in ("steps.jsonl is damaged</strong>: line 5", "timing.jsonl is damaged</strong>: line 1", "at step 12 "):
        assert text in page


def test_a_score_from_an_altered_log_is_left_out(sound, tmp_path, capsys):
    altered = edited(
        sound, tmp_path / "b", lambda lines: [re.sub(r'("top1": )(\d)', next_digit, *lines)], "evals.jsonl"
    )
    assert main(["stats", str(sound)]) == 0
    assert main(["stats", str(altered)]) == 2
    assert "evals.jsonl is damaged" in capsys.readouterr().err
    result = diff(sound, altered)
    assert [(finding.category, finding.title) for finding in result.findings] == [("damage", "evals.jsonl")]


def test_a_garbled_last_evaluation_is_not_replaced_by_the_one_before(tmp_path):
    run = edited(write_run(tmp_path / "a", 0, 70.0), tmp_path / "b", lambda lines: [lines[0], "?\n"], "evals.jsonl")
    group = score_runs("", [Run.open(run)])
    assert (group.values, "line 2 is garbled" in group.notes[0]) == ([], True)


def test_a_step_takes_a_few_bytes(tmp_path):
    """1 GB for 4 million steps is 250 bytes a step. benchmarks/long_run.py measures it at full size."""
    peaks = {}
    for steps in (3_000, 11_000):
        folders = [tmp_path / str(steps) / name for name in "ab"]
        for second, folder in enumerate(folders):
            long_run.write_run(folder, steps, second=bool(second))
        runs = list(map(Run.open, folders))
        assert all(run.config for run in runs)  # slow to load while memory is traced
        tracemalloc.start()
        outlines, result = Series(runs[:1]).outlines, diff(*runs)
        peaks[steps] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (outlines[0].last_step, len(result.drift.steps)) == (steps, steps - 1)
    assert (peaks[11_000] - peaks[3_000]) / 8_000 < 250
