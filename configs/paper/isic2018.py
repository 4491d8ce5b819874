"""ISIC 2018 under the published protocol.

It splits by image, so images of one lesion occur in several splits. The run also reports
`test_unseen`: the metrics on the test images whose lesion is not in training or validation.
"""

from biacnet_jax import Config, load_config


def get_config() -> Config:
    return load_config("paper/kvasir").override(
        {
            "name": "paper-isic2018",
            "data.dataset": "isic2018",
            "train.epochs": 25,
        }
    )
