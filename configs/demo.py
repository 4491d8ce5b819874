"""A pretrained ViT-Tiny on synthetic lesion-like images. It takes a minute or two on a CPU."""

from biacnet_jax import Config, DataConfig, ModelConfig, TrainConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(backbone="vit_tiny_patch16_224", image_size=128),
        data=DataConfig(dataset="synthetic"),
        train=TrainConfig(epochs=3, batch_size=16),
    )
