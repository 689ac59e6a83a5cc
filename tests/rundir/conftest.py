import shutil

import pytest

from tests.rundir.support import quick


@pytest.fixture(scope="session")
def straight(tmp_path_factory):
    """18 steps in one go."""
    return quick(tmp_path_factory.mktemp("straight"))


@pytest.fixture(scope="session")
def stopped_once(tmp_path_factory):
    return quick(tmp_path_factory.mktemp("stopped"), "train.stop_at_step=15")


@pytest.fixture
def folder(stopped_once, tmp_path):
    """A run to spoil, three steps from its end, with checkpoints of steps 9, 10 and 15."""
    return shutil.copytree(stopped_once.dir, tmp_path / "run")
