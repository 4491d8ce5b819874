"""Kvasir's second release, with 8,000 images, under the recommended recipe."""

from biacnet_jax import Config, DataConfig


def get_config() -> Config:
    return Config(data=DataConfig(dataset="kvasir_v2"))
