import jax
import numpy as np
import safetensors.numpy

import biacnet_jax as biacnet
from biacnet_jax.interop.architecture_detection import get_key_mapping
from biacnet_jax.interop.pretrained import load_backbone_model, load_pretrained_weights
from biacnet_jax.models.weights import build_model, get_weight_shapes
from tests.helpers import NO_STREAMS, make_model_config, make_random_weights
from weights_conversion import to_torch

RELEASED_MODEL = make_model_config(variant="released", num_classes=7)
IMAGENET_VIT = make_model_config(class_token=True, num_classes=1000, **NO_STREAMS)


def write_safetensors(
    directory, config=RELEASED_MODEL, naming="reference", transform=dict, dataset=None
):
    """Writes random weights under PyTorch's keys. `transform` may modify the state dict."""
    state_dict = to_torch(make_random_weights(config), get_key_mapping(config), naming)
    tensors = {key: np.array(x, order="C") for key, x in transform(state_dict).items()}
    path = directory / "model.safetensors"
    safetensors.numpy.save_file(tensors, path, {"dataset": dataset} if dataset else None)
    return path


def load_as_backbone(source, classes=("a", "b"), **model_settings):
    config = biacnet.Config(model=biacnet.ModelConfig(backbone=source, **model_settings))
    return load_pretrained_weights(config, classes)


def compute_embeddings(source, images, **options):
    """Returns the pooled features of Pillow images, with the source's own preprocessing."""
    metadata, weights = load_backbone_model(str(source), **options)
    config, preprocessing = metadata.architecture, metadata.preprocessing
    shapes = get_weight_shapes(config)
    classifier = {name: np.zeros(shapes[name]) for name in ("classifier.kernel", "classifier.bias")}

    @jax.jit
    def embed_pixels(weights, pixels):
        model = build_model(config, classifier | weights)
        return model.pool_features(model.feature_maps(preprocessing.normalise(pixels)).fused)

    return np.asarray(
        embed_pixels(weights, np.stack(list(map(preprocessing.resize_image, images))))
    )


def randomize_parameters(torch, model):
    """Gives every tensor of a PyTorch module an effect, including LayerScale, norms and biases."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_kernel = parameter.ndim > 1 and name.endswith("weight")
            parameter.copy_(noise / parameter[0].numel() ** 0.5 if is_kernel else 0.5 + noise / 4)
    return model.eval()
