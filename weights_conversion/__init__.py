"""Converts between PyTorch state dicts and the weights of biacnet_jax.

It imports neither JAX nor biacnet_jax. Only `.pth` files and `torch_twin` need PyTorch.
"""

from weights_conversion.key_mapping import KeyMapping, Naming
from weights_conversion.shape_validation import ConversionError, validate_shapes
from weights_conversion.state_dicts import from_torch, to_torch

__all__ = ["ConversionError", "KeyMapping", "Naming", "from_torch", "to_torch", "validate_shapes"]
