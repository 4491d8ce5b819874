import contextlib
import signal

import pytest

from biacnet_jax.errors import Interrupted
from biacnet_jax.training import setup
from biacnet_jax.training.signals import allow_interrupt, defer_signals, get_pending_signal
from tests.helpers import make_test_options


def test_unhandled_signal_is_raised_on_exit():
    original, events = signal.getsignal(signal.SIGTERM), []
    with pytest.raises(Interrupted) as interrupt, defer_signals():
        signal.raise_signal(signal.SIGTERM)
        events.append("saved")
    assert events == ["saved"] and interrupt.value.signal_number == signal.SIGTERM
    assert signal.getsignal(signal.SIGTERM) == original and get_pending_signal() is None


def test_discarded_interrupt_is_raised_again():
    with pytest.raises(Interrupted), defer_signals():
        with allow_interrupt(), contextlib.suppress(Interrupted):
            signal.raise_signal(signal.SIGTERM)
        with allow_interrupt():
            pytest.fail("The signal was lost.")


def test_sigterm_before_training_stops_immediately(image_directory, cli, tmp_path, monkeypatch):
    def raise_sigterm(_):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("The signal was deferred.")

    monkeypatch.setattr(setup, "load_examples", raise_sigterm)
    result = cli(
        "train", "--data", image_directory, "--out", tmp_path / "run", *make_test_options()
    )
    assert result.status == 128 + signal.SIGTERM and "Stopped by SIGTERM" in result.err
    assert not (tmp_path / "run").exists()
