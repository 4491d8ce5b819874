"""For a CPU: DINOv2-S without the streams, with only its last block trained. Needs --data.

The frozen blocks run once for each of two views of an image, and other seeds reuse their output.
docs/results.md compares the alternatives on validation data.
"""

from biacnet_jax import Config, ModelConfig, TrainConfig


def get_config() -> Config:
    return Config(
        model=ModelConfig(
            backbone="vit_small_patch14_dinov2",
            # A last block that computes only the class token costs a fortieth of a whole one.
            class_token=True,
            global_stream=False,
            local_stream=False,
            communication=False,
            gate=False,
        ),
        train=TrainConfig(
            epochs=8, trainable_blocks=1, views=2, patch_dropout=0.5, stochastic_depth=0
        ),
    )
