import pytest

from vitscale.config.schema import TrainSettings
from vitscale.training.optim.schedule import learning_rate


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ("cosine", [0.5, 1, 1, 0.882843, 0.6, 0.317157]),
    ],
)
def test_warm_up_then_decay(schedule, expected):
    train = TrainSettings(lr=1, final_lr=0.2, schedule=schedule)
    rates = [learning_rate(step, 6, 2, train) for step in range(1, 7)]
    assert rates == pytest.approx(expected, abs=1e-6)


def test_a_run_shorter_than_its_warm_up_only_warms_up():
    assert learning_rate(2, 2, 10_000, TrainSettings(lr=1)) == 2e-4
