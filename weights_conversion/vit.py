"""The key mapping of the Vision Transformer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from weights_conversion.key_mapping import (
    IDENTITY,
    LINEAR,
    KeyMapping,
    Library,
    Match,
    Rule,
    StateDict,
    TimmArguments,
    create_patch_layout,
)
from weights_conversion.vit_architecture import ViTArchitecture
from weights_conversion.vit_detection import match_vit

# fmt: off
_BLOCK_RULES = [  # Flax, timm, torchvision
    ("attention_norm.",       "norm1.",      "ln_1.",                    IDENTITY),
    ("attention.qkv.",        "attn.qkv.",   "self_attention.in_proj_",  LINEAR),
    ("attention.query_bias",  "attn.q_bias", None,                       IDENTITY),
    ("attention.value_bias",  "attn.v_bias", None,                       IDENTITY),
    ("attention.output.",     "attn.proj.",  "self_attention.out_proj.", LINEAR),
    ("attention_layer_scale", "ls1.gamma",   None,                       IDENTITY),
    ("mlp_norm.",             "norm2.",      "ln_2.",                    IDENTITY),
    ("mlp.gate.",             "mlp.fc1_g.",  None,                       LINEAR),
    ("mlp.hidden.",           "mlp.fc1.",    "mlp.0.",                   LINEAR),
    ("mlp.output.",           "mlp.fc2.",    "mlp.3.",                   LINEAR),
    ("mlp_layer_scale",       "ls2.gamma",   None,                       IDENTITY),
]
_OUTER_RULES = [
    ("class_token",     "cls_token", "class_token",           IDENTITY),
    ("register_tokens", "reg_token", None,                    IDENTITY),
    ("pos_embed",       "pos_embed", "encoder.pos_embedding", IDENTITY),
    ("pre_norm.",       "norm_pre.", None,                    IDENTITY),
    ("norm.",           "norm.",     "encoder.ln.",           IDENTITY),
]
# fmt: on

_FIXED_TIMM_ARGUMENTS: TimmArguments = {
    "in_chans": (3,),
    **dict.fromkeys(("proj_bias", "final_norm"), (True,)),
    **dict.fromkeys(("qk_norm", "scale_attn_norm", "scale_mlp_norm"), (False,)),
    **dict.fromkeys(("pool_include_prefix", "use_naflex"), (False,)),
}
_SHARED_TWIN_ARGUMENTS = (
    *("patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "qkv_bias"),
    *("init_values", "norm_eps", "class_token", "no_embed_class", "global_pool"),
)
_TIMM_RENAMES = {"num_reg_tokens": "reg_tokens", "use_fc_norm": "fc_norm"}


@dataclass(frozen=True)
class ViTKeyMapping(KeyMapping):
    """In timm, a ViT with rotary positions is an `Eva`, and any other a `VisionTransformer`."""

    architecture: ViTArchitecture

    @property
    def has_torchvision_model(self) -> bool:
        """Whether torchvision's `VisionTransformer` has these tensors and this function."""
        vit = self.architecture
        plain = ViTArchitecture(vit.embed_dim, vit.depth, vit.num_heads, vit.patch_size)
        plain = replace(plain, pos_embed_resampling=vit.pos_embed_resampling)
        return all(getattr(vit, name) == value for name, value in vars(plain).items())

    def get_rules(self, library: Library) -> list[Rule]:
        if self._uses_torchvision_keys(library):
            patch_prefix, block_prefix = "conv_proj.", "encoder.layers.encoder_layer_#."
            outer_rules, block_rules = (
                [(flax, name, layout) for flax, _, name, layout in rules if name]
                for rules in (_OUTER_RULES, _BLOCK_RULES)
            )
        else:
            patch_prefix, block_prefix = "patch_embed.proj.", "blocks.#."
            renames = self._get_timm_key_renames()
            outer_rules, block_rules = (
                [(flax, renames.get(name, name), layout) for flax, name, _, layout in rules]
                for rules in (_OUTER_RULES, _BLOCK_RULES)
            )
        return [
            ("patch_embedding.", patch_prefix, create_patch_layout(self.architecture.patch_size)),
            *outer_rules,
            *((f"blocks.#.{flax}", block_prefix + name, x) for flax, name, x in block_rules),
        ]

    def get_classifier_prefix(self, library: Library) -> str:
        return "heads.head." if self._uses_torchvision_keys(library) else "head."

    def match_state_dict(self, state_dict: StateDict) -> Match | None:
        return match_vit(state_dict)

    def get_timm_arguments(self) -> TimmArguments:
        return _FIXED_TIMM_ARGUMENTS

    def convert_timm_arguments(self, model_args: Mapping[str, Any]) -> Mapping[str, Any]:
        arguments = {_TIMM_RENAMES.get(name, name): value for name, value in model_args.items()}
        # The tensors determine both. Many values give the same tensors, so they need not be equal.
        for name in ("mlp_ratio", "init_values"):
            arguments.pop(name, None)
        if arguments.get("fc_norm", False) is None:
            del arguments["fc_norm"]
        if arguments.get("norm_layer") == "layernorm":
            del arguments["norm_layer"]
            arguments["norm_eps"] = 1e-6
        match arguments.get("patch_size"):
            case [height, width] if height == width:
                arguments["patch_size"] = height
        return arguments

    def get_torch_twin_arguments(self) -> dict[str, Any]:
        vit = self.architecture
        if not self.has_torchvision_model:
            return self.get_timm_twin_arguments()
        return {
            "width": vit.embed_dim,
            "depth": vit.depth,
            "heads": vit.num_heads,
            "patch": vit.patch_size,
        }

    def get_timm_twin_arguments(self) -> dict[str, Any]:
        """Names a timm model with the same layer classes, and the arguments that make it this one.

        The twin converts `norm_eps` to timm's `norm_layer`, which is not a plain value.
        """
        vit = self.architecture
        arguments = {name: getattr(vit, name) for name in _SHARED_TWIN_ARGUMENTS}
        if vit.has_rope:
            timm_name = "vit_small_patch16_dinov3"
            arguments |= {
                "num_reg_tokens": vit.reg_tokens,
                "use_pre_transformer_norm": vit.pre_norm,
                "use_fc_norm": vit.fc_norm,
                "rope_temperature": vit.rope_temperature,
                "swiglu_mlp": vit.mlp_layer == "swiglu",
                "swiglu_align_to": 1,  # 0 would select the packed form.
            }
        else:
            is_packed = vit.mlp_layer == "swiglu_packed"
            timm_name = "vit_giant_patch14_dinov2" if is_packed else "vit_base_patch16_224"
            names = ("reg_tokens", "pre_norm", "fc_norm", "act_layer")
            arguments |= {name: getattr(vit, name) for name in names}
        return {"timm_name": timm_name, "timm_args": arguments}

    def _uses_torchvision_keys(self, library: Library) -> bool:
        return library != "timm" and self.has_torchvision_model

    def _get_timm_key_renames(self) -> dict[str, str]:
        vit, renames = self.architecture, {}
        if vit.fc_norm:
            renames["norm."] = "fc_norm."
        if vit.mlp_layer == "swiglu":
            renames["mlp.fc1."] = "mlp.fc1_x."
        if vit.has_rope:
            renames |= {"ls1.gamma": "gamma_1", "ls2.gamma": "gamma_2"}
        return renames
