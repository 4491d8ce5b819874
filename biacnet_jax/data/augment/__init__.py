"""The paper's data augmentation (Section 3.2) in JAX, with torchvision's parameter semantics.

Each transform takes one image of shape (3, H, W) in [0, 1], and explicit parameters. The `sample_`
functions generate random parameters.
"""

from biacnet_jax.data.augment.pipeline import augment_batch

__all__ = ["augment_batch"]
