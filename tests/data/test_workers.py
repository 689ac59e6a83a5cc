"""Worker processes: the same bytes as without them, and no hang or leftover whoever dies."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.data.support import DEIT, hashes, make_config, picture, train_batches
from xbench.data import TrainLoader, from_dataset, open_split
from xbench.errors import RunError, UserError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")
REPOSITORY = Path(__file__).parents[2]


def children(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return {int(child) for task in tasks for child in (task / "children").read_text().split()}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def in_memory(source):
    """The same images as a user's data set, for which workers are forked instead of spawned."""
    return from_dataset([(source.read(i), source.label(i)) for i in range(len(source))])


@pytest.mark.parametrize(("start", "workers"), [("spawn", 2), ("fork", 1), ("fork", 3)])
def test_workers_give_the_same_bytes_and_ignore_signals(photos, start, workers):
    config = make_config(photos, *DEIT, "train.global_batch=23")
    expected, source = train_batches(config, range(12)), open_split(config.data, "train")
    others, descriptors = children(os.getpid()), len(os.listdir("/proc/self/fd"))
    source = source if start == "spawn" else in_memory(source)
    with TrainLoader(config, source, range(12), range(23), workers=workers) as loader:
        started, batches = children(os.getpid()) - others, []
        assert len(started) == workers
        for pid in started:  # while they are still starting
            os.kill(pid, signal.SIGINT)
        for batch in loader:
            batches.append(batch)
            assert children(os.getpid()) - others == started  # none has died and been replaced
            for pid in started:
                os.kill(pid, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)[batch.step % 3])
    # Compared at the end, so that a batch overwritten by a later one would show.
    assert all(torch.equal(a.images, b.images) and a.hash == b.hash for a, b in zip(batches, expected, strict=True))
    del loader
    assert children(os.getpid()) == others
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize(("start", "after"), [("spawn", 0), ("fork", 3)])
def test_a_killed_worker_is_replaced(photos, start, after, caplog):
    config, others = make_config(photos), children(os.getpid())
    source = open_split(config.data, "train")
    with TrainLoader(
        config, source if start == "spawn" else in_memory(source), range(40), range(12), workers=2
    ) as loader:
        batches = iter(loader)
        made = [next(batches) for _ in range(after)]
        victim = min(children(os.getpid()) - others)
        os.kill(victim, signal.SIGKILL)
        made += batches
    assert all(torch.equal(a.images, b.images) for a, b in zip(made, train_batches(config, range(40)), strict=True))
    assert f"(process {victim}) was killed by SIGKILL" in caplog.text
    assert children(os.getpid()) == others


def test_an_item_that_kills_every_worker_is_an_error():
    class Fatal(list):
        targets = (0,)

        def __getitem__(self, index):
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RunError, match=r"died 3 times over one batch.* killed by SIGKILL.*data\.workers"):
        hashes(make_config("demo"), source=from_dataset(Fatal([0])), workers=1)


def test_errors_in_a_worker_reach_the_caller():
    class Faulty(list):
        targets = (0,)

        def __getitem__(self, index):
            raise KeyError("no such row")

    with pytest.raises(RunError, match="KeyError: 'no such row'"):
        hashes(make_config("demo"), source=from_dataset(Faulty([0])), workers=1)
    with pytest.raises(UserError, match="Remove its transform"):
        hashes(make_config("demo"), source=from_dataset([(torch.zeros(3, 8, 8), 0)]), workers=1)


def test_a_forked_worker_can_use_torch():
    class Computing(list):
        def __getitem__(self, index):
            (torch.ones(400, 400) @ torch.ones(400, 400)).exp()
            return super().__getitem__(index)

    source, config = from_dataset(Computing([(picture(0), 0), (picture(1), 1)])), make_config("demo")
    assert hashes(config, source=source, workers=1) == hashes(config, source=source)


SCRIPT = """
import os, sys, time
from tests.data.support import make_config, picture
from xbench.data import TrainLoader, from_dataset, open_split

class Stuck(list):
    targets = [0]
    def __getitem__(self, index):
        print("stuck", flush=True)
        time.sleep(600)

config = make_config("demo")
with (
    TrainLoader(config, open_split(config.data, "train"), range(99), range(12), workers=1) as spawned,
    TrainLoader(config, from_dataset(Stuck([0])), range(99), range(12), workers=1) as forked,
):
    next(iter(spawned))
    next(iter(forked))
"""


def test_workers_of_an_unguarded_script_die_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, env=environment) as script:
        try:
            assert script.stdout.readline() == b"stuck\n"
            workers = children(script.pid)
            maps = [Path(f"/proc/{pid}/maps").read_text() for pid in workers]
        finally:
            script.kill()
    assert len(workers) == 2
    assert not any("/dev/shm" in text for text in maps)
    deadline = time.monotonic() + 60
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, workers))


def test_importing_the_package_is_light():
    code = "import sys, xbench.data; print(*{'torch', 'numba', 'scipy', 'timm', 'fsspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY).strip() == b""
