from biacnet_jax.artifacts.model_directory import write_model
from tests.helpers import NO_STREAMS, make_model_config, make_model_metadata, make_random_weights


def write_backbone(directory, **changes):
    """Writes a model directory that stands in for pretrained weights."""
    config = make_model_config(**{"image_size": 32} | NO_STREAMS | changes)
    write_model(directory, make_model_metadata(config), make_random_weights(config))
    return directory
