import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from tests.compare.fake_runs import write_run
from xbench.cli import main
from xbench.compare.diff import diff
from xbench.compare.report import render
from xbench.compare.report.plots import plot_curves, plot_drift
from xbench.compare.report.series import MOST_POINTS, Series, curve, sort_into_series
from xbench.rundir import Run


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for seed, top1 in enumerate((70.0, 71.0, 72.0)):
        write_run(folder / "a" / str(seed), seed, top1, losses=(2.0 + seed, 1.0))
        write_run(folder / "b" / str(seed), seed, top1 - 5 + seed / 10, "optim.lr=5e-4", losses=(2.0 + seed, 1.5))
    return folder


def test_the_page_holds_results_the_diff_and_each_runs_record_and_loads_nothing(sweep, tmp_path, capsys):
    assert main(["report", str(sweep), str(sweep / "a/0"), "-o", str(tmp_path / "new/report.html"), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["runs"]) == 6
    page = Page((tmp_path / "new/report.html").read_text(encoding="utf-8"))
    found = diff(Run.open(sweep / "a/0"), Run.open(sweep / "b/0"))
    for text in ("71.00 ± 1.00", "-4.90, different", found.verdict, found.findings[0].why, found.drift.text, "Drift"):
        assert text in page.text
    for text in ("python train.py run.dir=", "Test CPU", "torch 2.9.0", "1:02:05"):
        assert page.text.count(text) == 6
    assert page.tags.count("svg") == 5  # top-1, both losses, the LR and the drift
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))


def test_names_stay_text(tmp_path):
    names = ["<script>alert(1)<", "a\"b'c onload=x &amp; $\\frac{$ <img src=x>"]
    runs = [
        write_run(tmp_path / names[0] / "script>", 0, 70.0),
        write_run(tmp_path / names[1], 0, 70.0, "data.root=<b>"),
    ]
    page = Page(render([Run.open(run) for run in runs], title="</title><i>"))
    assert not {"script", "img", "b", "i"} & set(page.tags)
    assert "onload" not in dict(page.attributes)
    assert all(text in page.text for text in ("<script>alert(1)</script>", names[1], "root: <b>", "</title><i>"))


MEASURE_TABLES = """<script>
const width = element => element.getBoundingClientRect().width;
document.title = JSON.stringify([...document.querySelectorAll("table")].map(table =>
  [table.parentElement, table, table.querySelector("th:last-child")].map(width)));
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_long_value_leaves_room_for_the_last_column(tmp_path):
    long = "long_name_" * 12
    runs = [write_run(tmp_path / "a", 0, 70.0), write_run(tmp_path / long, 0, 65.0, f"model.checkpoint={long}")]
    page = re.sub("<meta http-equiv.*?>", "", render([Run.open(run) for run in runs]))  # its policy forbids scripts
    (tmp_path / "report.html").write_text(page + MEASURE_TABLES, encoding="utf-8")
    browser = ["chromium", "--headless", "--disable-gpu", "--window-size=1280,800", f"--user-data-dir={tmp_path / 'p'}"]
    browser += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser += ["--no-sandbox"] if os.geteuid() == 0 else []  # as root it does not start otherwise
    shown = subprocess.check_output(
        [*browser, "--dump-dom", (tmp_path / "report.html").as_uri()], text=True, timeout=120
    )
    results, differences = json.loads(re.search("<title>(.*?)</title>", shown)[1])
    for room, table, last_column in (results, differences):
        assert table <= room + 1
        assert last_column >= table / 4


def test_a_series_is_distinct_seeds_of_one_recipe_and_precision(sweep, tmp_path):
    again, bf16 = write_run(tmp_path / "again", 0, 70.0), write_run(tmp_path / "bf16", 7, 70.0, precision="amp_bf16")
    folders = [sweep / "a/0", sweep / "b/0", sweep / "a/1", again, bf16]
    series = sort_into_series([Run.open(folder) for folder in folders])
    assert [[run.dir for run in own.runs] for own in series] == [
        [folders[0], folders[2]],
        [folders[1]],
        [again],
        [bf16],
    ]


def test_a_band_spans_the_seeds_that_reached_each_step(tmp_path):
    losses = [(2.0, 3.0), (3.0, None), (4.0, 9.0)]
    runs = [Run.open(write_run(tmp_path / str(seed), seed, 70.0, losses=losses[seed])) for seed in range(3)]
    log = runs[2].dir / "steps.jsonl"
    log.write_text(log.read_text().splitlines(keepends=True)[0])
    found = curve(Series(runs), "steps.jsonl", "loss")
    assert np.array([found.epochs, found.low, found.mean, found.high]).tolist() == [[1, 2], [2, 3], [3, 3], [4, 3]]


def test_a_run_of_60000_steps_makes_small_plots(tmp_path):
    steps = range(1, 60_001)
    noise = np.random.default_rng(0).random(len(steps))
    found = curve(Series([Run.open(write_run(tmp_path / "a", 0, 70.0, losses=noise.tolist()))]), "steps.jsonl", "loss")
    assert len(found.mean) <= MOST_POINTS and found.mean.mean() == pytest.approx(noise.mean(), rel=1e-3)
    assert len(plot_curves([found])) + len(plot_drift(steps, noise, noise, 5, 1)) < 150_000


def test_a_run_that_has_only_just_started(tmp_path):
    folder = write_run(tmp_path / "new", 0, 0.0, status="running")
    for log in folder.glob("*.jsonl"):
        log.unlink()
    assert "running at step 0 of 2" in Page(render([Run.open(folder)])).text


def test_mistakes_write_nothing(sweep, tmp_path, capsys):
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 2
    assert "is not a run directory" in capsys.readouterr().err
    assert main(["report", str(sweep), "-o", str(tmp_path / "config.yaml")]) == 2
    assert not list(tmp_path.iterdir())
