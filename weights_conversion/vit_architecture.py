"""The hyperparameters of a Vision Transformer, shared by its module and its key mapping."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

ActivationName = Literal["gelu", "gelu_tanh", "quick_gelu", "silu"]

LAYER_SCALE_INIT = 1e-5
"""The `init_values` of DINOv2, and of any checkpoint with LayerScale: its tensors replace it."""


@dataclass(frozen=True)
class ViTArchitecture:
    """The arguments of a ViT. Where timm's `VisionTransformer` has one, it has the same name.

    Attributes:
        embed_dim: The width of a token.
        depth: The number of blocks.
        num_heads: The number of attention heads, which must divide `embed_dim`.
        patch_size: The height and width of a patch, in pixels.
        mlp_ratio: The output width of the MLP's first layer, as a multiple of `embed_dim`.
        mlp_layer: "swiglu_packed" splits that output into a gate and a value (DINOv2-g).
            "swiglu" has a separate layer of that width for the gate (DINOv3).
        act_layer: The MLP's activation. SwiGLU needs "silu".
        qkv_bias: Whether queries, keys and values have a bias. Rotated keys never have one.
        init_values: The initial value of LayerScale, or None for no LayerScale.
        norm_eps: The epsilon of every LayerNorm.
        pre_norm: Whether a LayerNorm precedes the first block, and the patch embedding has no
            bias (CLIP).
        class_token: Whether the sequence starts with a class token.
        reg_tokens: The number of register tokens, which follow the class token.
        no_embed_class: Whether the position embedding covers only the patches.
        pos_embed: "learn" adds a learned position embedding. "rope" rotates the patches' queries
            and keys instead (DINOv3).
        pos_embed_resampling: The library whose interpolation adapts a learned position embedding
            to another image size. Both are bicubic; timm's is antialiased.
        rope_temperature: The base of the rotation's wavelengths.
        global_pool: The input of the pretrained head: the class token, or the mean patch token.
            A model's own pooling is selected by `model.class_token`.
        fc_norm: Whether the last LayerNorm follows the pooling.
    """

    embed_dim: int
    depth: int
    num_heads: int
    patch_size: int = 16
    _: KW_ONLY
    mlp_ratio: float = 4.0
    mlp_layer: Literal["mlp", "swiglu_packed", "swiglu"] = "mlp"
    act_layer: ActivationName = "gelu"
    qkv_bias: bool = True
    init_values: float | None = None
    norm_eps: float = 1e-6
    pre_norm: bool = False
    class_token: bool = True
    reg_tokens: int = 0
    no_embed_class: bool = False
    pos_embed: Literal["learn", "rope"] = "learn"
    pos_embed_resampling: Literal["timm", "transformers"] = "timm"
    rope_temperature: float = 100.0
    global_pool: Literal["token", "avg"] = "token"
    fc_norm: bool = False

    @property
    def head_dim(self) -> int:
        return self.embed_dim // self.num_heads

    @property
    def mlp_dim(self) -> int:
        """The output width of the MLP's first layer."""
        return int(self.embed_dim * self.mlp_ratio)

    @property
    def prefix_token_count(self) -> int:
        """The number of tokens before the patches."""
        return self.class_token + self.reg_tokens

    @property
    def prefix_position_count(self) -> int:
        """The number of rows of the position embedding before those of the patches."""
        return 0 if self.no_embed_class else self.prefix_token_count

    @property
    def has_rope(self) -> bool:
        return self.pos_embed == "rope"
