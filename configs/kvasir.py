"""Kvasir: the paper's model, data, batch size and epochs, with the recommended recipe."""

from biacnet_jax import Config, DataConfig, TrainConfig


def get_config() -> Config:
    return Config(data=DataConfig(dataset="kvasir"), train=TrainConfig(epochs=20))
