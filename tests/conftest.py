import gc
import json
from dataclasses import dataclass

import pytest
from threadpoolctl import threadpool_limits

from calibrant.cli.main import run


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def pytest_collection_finish():
    """The collector would otherwise walk through all of torch and scikit-learn again and again."""
    gc.freeze()
    gc.set_threshold(100_000)
    # The test processes fill the cores already, so the threads of BLAS and torch would only wait for each other.
    threadpool_limits(1)


def pytest_unconfigure():
    """Frozen objects are never collected, which torch's triton would report as leaks at exit."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    """Small crops and, where they are left unset, few steps."""
    monkeypatch.setattr("calibrant.softmax.neural.training._CROP_SIDES", {2: 24, 3: 10})
    monkeypatch.setattr("calibrant.softmax.neural.training._MOST_STEPS", 36)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in a scratch folder. It must succeed, or fail with a message that holds `fails`."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, fails=None):
        outcome = Outcome(run([str(argument) for argument in arguments]), *capsys.readouterr())
        if fails is None:
            assert outcome.status == 0, outcome.err
        else:
            assert (outcome.status, outcome.err.count("Error: "), outcome.out) == (1, 1, ""), outcome
            assert all(part in outcome.err for part in ([fails] if isinstance(fails, str) else fails)), outcome.err
        return outcome

    return call
