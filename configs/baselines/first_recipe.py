"""The default optimizer with the paper's augmentation and class weights. Needs --data."""

from biacnet_jax import Config, TrainConfig, load_config


def get_config() -> Config:
    return Config(
        augment=load_config("paper/kvasir").augment,
        train=TrainConfig(
            class_weight_power=0.5,
            balance=0,
            stochastic_depth=0,
            small_steps=0,
            new_layers="random",
        ),
    )
