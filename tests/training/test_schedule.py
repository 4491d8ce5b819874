import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from biacnet_jax import Config, TrainConfig
from biacnet_jax.config.resolved import resolve_config
from biacnet_jax.training.schedule import Schedule


def make_schedule(config, image_count):
    return Schedule(resolve_config(Config(train=config)).train, 224, image_count)


def get_learning_rates(steps, **settings):
    schedule = make_schedule(TrainConfig(learning_rate=1, **settings), image_count=320)
    return schedule.get_learning_rates(np.array(steps)).tolist()


def test_cosine_schedule_warms_up_then_decays():
    assert get_learning_rates([0, 10, 55, 100], epochs=10) == pytest.approx([1 / 11, 1, 0.5, 0])


def test_step_schedule_decays_every_fifth_epoch():
    rates = get_learning_rates([0, 49, 50, 100], schedule="step", warmup=0)
    assert rates == pytest.approx([1, 1, 0.9, 0.81])


@given(
    config=st.builds(
        TrainConfig,
        epochs=st.integers(1, 5),
        freeze_epochs=st.integers(0, 6),
        small_steps=st.floats(0, 0.99),
    ),
    image_count=st.integers(1, 900),
    first_step=st.integers(0, 150),
    max_length=st.integers(1, 16),
)
def test_dispatches_cover_the_remaining_steps_within_epochs_and_phases(
    config, image_count, first_step, max_length
):
    schedule = make_schedule(config, image_count)
    remaining = range(min(first_step, schedule.step_count), schedule.step_count)
    dispatches = schedule.split_into_dispatches(remaining.start, max_length)
    assert [step for steps in dispatches for step in steps] == list(remaining)
    for steps in dispatches:
        assert len(steps) <= max_length
        assert len({(x // schedule.steps_per_epoch, schedule.get_phase(x)) for x in steps}) == 1
    phases = dict.fromkeys(map(schedule.get_phase, remaining))
    assert schedule.get_phases(remaining.start) == list(phases)
