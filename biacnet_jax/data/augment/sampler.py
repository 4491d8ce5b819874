"""The random numbers for the augmentation of one image."""

import math

import jax
from jaxtyping import Array, PRNGKeyArray

_BUFFER_SIZE = 64


class UniformSampler:
    """Returns consecutive slices of one `jax.random.uniform` call.

    A separate PRNG key for each parameter would add seconds of compile time. The order of the calls
    determines their values, so changing it changes the results of a seed.
    """

    def __init__(self, key: PRNGKeyArray) -> None:
        self._remaining = jax.random.uniform(key, (_BUFFER_SIZE,))

    def sample_uniform(self, *shape: int, low: float = 0, high: float = 1) -> Array:
        sample_count = math.prod(shape)
        samples = self._remaining[:sample_count].reshape(shape)
        self._remaining = self._remaining[sample_count:]
        return low + (high - low) * samples

    def sample_bernoulli(self, probability: float) -> Array:
        return self.sample_uniform() < probability
