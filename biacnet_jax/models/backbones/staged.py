"""The interface of a backbone that can be split between its blocks."""

from typing import Any

from jaxtyping import Array, PRNGKeyArray

from biacnet_jax.models.backbones.base import Backbone, BackboneConfig
from biacnet_jax.models.layers import FeatureMap, Images


class StagedBackbone(Backbone):
    """A backbone that can be split between its blocks, for `train.trainable_blocks`.

    A block is the unit of `BackboneConfig.block_count`: a transformer block, or a whole stage of a
    hierarchical network. The hidden state between blocks is one array, with the batch axis first.

    Attributes:
        config: The backbone's config.
    """

    config: BackboneConfig

    def forward_features(self, images: Images, **inputs: Any) -> FeatureMap:
        """Applies the stem, every block and the output layers.

        Args:
            images: Normalized images, of shape (B, H, W, 3).
            **inputs: Keyword arguments for `forward_blocks`.

        Returns:
            A float32 array of shape (B, grid_size, grid_size, num_features).
        """
        indices = range(self.config.block_count)
        return self.forward_output(
            self.forward_blocks(self.forward_stem(images), indices, **inputs)
        )

    def forward_stem(self, images: Images) -> Array:
        """Applies the layers before the first block.

        Args:
            images: Normalized images, of shape (B, H, W, 3).

        Returns:
            The hidden state.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement forward_stem.")

    def forward_blocks(self, hidden: Array, indices: range) -> Array:
        """Applies consecutive blocks. Optional inputs, such as `drop_path_mask`, cover all blocks.

        Args:
            hidden: The hidden state before the first of them.
            indices: Their indices. The range may be empty.

        Returns:
            The hidden state after the last of them.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement forward_blocks.")

    def forward_output(self, hidden: Array) -> FeatureMap:
        """Applies the layers after the last block.

        Args:
            hidden: The hidden state after the last block.

        Returns:
            The float32 feature map. By default, `hidden` itself.
        """
        return hidden.astype("float32")

    def drop_patches(self, hidden: Array, keys: PRNGKeyArray, rate: float) -> Array:
        """Removes random patch tokens before a block. Needed if `supports_patch_dropout` is set.

        Args:
            hidden: The hidden state.
            keys: One PRNG key per image.
            rate: The fraction of the patch tokens to remove.

        Returns:
            A hidden state with fewer tokens, from which the class token can be computed.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement drop_patches.")
