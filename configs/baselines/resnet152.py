"""A plain ResNet-152, with the default recipe. Needs --data."""

from biacnet_jax import Config, load_config


def get_config() -> Config:
    changes = {"name": "resnet152", "model.backbone": "resnet152"}
    return load_config("baselines/vit").override(changes)
