import pytest

from biacnet_jax.training.train_state import TrainingProgress


def make_progress(*rows):
    history = [
        {"epoch": epoch, "val_macro_f1": macro_f1, "val_loss": loss}
        for epoch, (macro_f1, loss) in enumerate(rows, start=1)
    ]
    return TrainingProgress("macro_f1", history)


def test_best_epoch_is_selected_by_macro_f1_then_by_loss():
    assert make_progress((0.5, 0.1), (0.8, 0.6), (0.8, 0.4), (0.7, 0.2)).best_epoch == 3


@pytest.mark.parametrize("undefined", [None, ""])
def test_last_epoch_is_best_without_macro_f1(undefined):
    assert make_progress((undefined, 1), (undefined, 2), (undefined, 3)).best_epoch == 3
