"""A plain ViT-B/16 with averaged patch tokens, and the default recipe. Needs --data."""

from biacnet_jax import Config, ModelConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(global_stream=False, local_stream=False, communication=False, gate=False)
    )
