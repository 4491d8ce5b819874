"""Kvasir under the published protocol. Its optimizer settings harm a pretrained ViT.

It splits by image, so frames of one video occur in several splits. The run also reports
`test_unseen`: the metrics on the test images with no frame or duplicate in training or validation.
"""

from biacnet_jax import AugmentConfig, Config, DataConfig, ExplainConfig, TrainConfig


def get_config() -> Config:
    return Config(
        name="paper-kvasir",
        data=DataConfig(dataset="kvasir", split_by="image"),
        # The paper names the operations. Their ranges are those of the reference implementation.
        augment=AugmentConfig(
            rotation=20,
            brightness=0.2,
            contrast=0.2,
            saturation=0.2,
            hue=0.05,
            erase=0.25,
            mixup=0.4,
        ),
        explain=ExplainConfig(layer="fused"),
        train=TrainConfig(
            epochs=20,
            learning_rate=1e-3,
            layer_decay=1.0,
            warmup=0.0,
            schedule="step",
            step_epochs=5,
            step_factor=0.9,
            clip_norm=None,
            stochastic_depth=0,
            balance=0,
            small_steps=0,
            new_layers="random",
            # The paper gives no decay and no exponent. These are PyTorch's default decay,
            # applied as in the reference implementation, and that code's default exponent.
            weight_decay=0.01,
            weight_decay_on="all",
            class_weight_power=1.0,
        ),
    )
