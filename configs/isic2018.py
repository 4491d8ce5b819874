"""ISIC 2018, split by lesion: the paper's model, batch size and epochs, the recommended recipe."""

from biacnet_jax import Config, DataConfig, TrainConfig


def get_config() -> Config:
    return Config(data=DataConfig(dataset="isic2018"), train=TrainConfig(epochs=25))
