"""Every setting, with its default. The defaults are the recommended recipe.

scripts/config_reference.py generates docs/config.md from the docstrings of the fields.
"""

from biacnet_jax.config.schema.augment import AugmentConfig
from biacnet_jax.config.schema.data import TFDS_PREFIX, DataConfig
from biacnet_jax.config.schema.model import STREAM_SWITCHES, ModelConfig, Variant
from biacnet_jax.config.schema.root import Config, ExplainConfig
from biacnet_jax.config.schema.train import TrainConfig

__all__ = [
    "STREAM_SWITCHES",
    "TFDS_PREFIX",
    "AugmentConfig",
    "Config",
    "DataConfig",
    "ExplainConfig",
    "ModelConfig",
    "TrainConfig",
    "Variant",
]
