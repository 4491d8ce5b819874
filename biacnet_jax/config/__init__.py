"""The config of a run: its schema, its files, and the resolution of its defaults."""

from biacnet_jax.config.loading import load_config
from biacnet_jax.config.schema import (
    STREAM_SWITCHES,
    AugmentConfig,
    Config,
    DataConfig,
    ExplainConfig,
    ModelConfig,
    TrainConfig,
)

__all__ = [
    "STREAM_SWITCHES",
    "AugmentConfig",
    "Config",
    "DataConfig",
    "ExplainConfig",
    "ModelConfig",
    "TrainConfig",
    "load_config",
]
