import numpy as np
import pytest

from biacnet_jax import Config, TrainConfig
from biacnet_jax.config.resolved import resolve_config
from biacnet_jax.data.batches import assign_views, create_batch_sampler
from biacnet_jax.data.examples import compute_class_weights

LABELS = np.repeat([0, 1, 2], [64, 16, 4])


def sample_batches(step_count, **settings):
    config = resolve_config(Config(train=TrainConfig(batch_size=8, **settings))).train
    return np.array(list(create_batch_sampler(LABELS, config, step_count)))


def test_each_pass_is_a_new_permutation():
    first, second = sample_batches(21, balance=0).reshape(2, 84)
    assert sorted(first) == sorted(second) == list(range(84))
    assert list(first) != list(second)


@pytest.mark.parametrize("sampler_power", [None, 1])
def test_batch_depends_only_on_seed_and_step(sampler_power):
    settings = {"sampler_power": sampler_power, "balance": 0}
    batches = sample_batches(5, **settings)
    np.testing.assert_array_equal(batches, sample_batches(40, **settings)[:5])
    assert (batches != sample_batches(5, **settings, seed=1)).any()


def test_class_balanced_sampling_stratifies_batches_and_cycles_through_each_class():
    batches = sample_batches(70)
    for label, fraction in enumerate(np.array([8, 4, 2]) / 14):
        assert abs((LABELS[batches] == label).sum(1) - 8 * fraction).max() < 2.5
        sampled, members = batches[LABELS[batches] == label], np.flatnonzero(label == LABELS)
        assert len(sampled) == pytest.approx(560 * fraction, abs=1)
        first, second = sampled[: 2 * len(members)].reshape(2, -1)
        assert sorted(first) == sorted(second) == list(members)
    np.testing.assert_array_equal(batches, sample_batches(70))
    assert (batches != sample_batches(70, seed=1)).any()


@pytest.mark.parametrize(("power", "ratios"), [(1, [1, 1, 1]), (0.5, [8, 4, 2]), (0, [64, 16, 4])])
def test_sampler_power_sets_class_frequencies(power, ratios):
    labels = LABELS[sample_batches(1000, sampler_power=power).ravel()]
    np.testing.assert_allclose(np.bincount(labels) / 8000, ratios / np.sum(ratios), atol=0.02)


def test_class_weights_are_a_power_of_inverse_frequency():
    weights = compute_class_weights(LABELS, 0.5)
    np.testing.assert_allclose(weights**2, [84 / 64, 84 / 16, 21], rtol=1e-6)


def test_assign_views_cycles_through_a_seed_independent_set():
    sample_counts = [1, 3, 0, 4, 10, 6]
    indices = np.random.default_rng(0).permutation(np.repeat(range(6), sample_counts)).reshape(6, 4)
    first, second = (assign_views(indices, 4, seed) for seed in (0, 1))
    assert (first != second).any()
    for views in (first, second):
        for index, sample_count in enumerate(sample_counts):
            sequence = views[indices == index].tolist()
            assert sorted(sequence[:4]) == list(range(min(sample_count, 4)))
            assert sequence[4:] == sequence[:-4]
