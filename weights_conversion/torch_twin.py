"""Both variants of BIAC-Net in PyTorch, with the state dict keys of the reference implementation.

It runs every `.pth` file that `biacnet export` writes, and is the baseline in tests and benchmarks.
It needs only torch and torchvision, and timm for a backbone that torchvision lacks, so the file can
be copied into another project.
"""

import math
from collections.abc import Mapping
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import VisionTransformer
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet


def load(path: str | PathLike[str]) -> "TorchBIACNet":
    """Loads an exported model.

    Args:
        path: A `.pth` file that `biacnet export` wrote.

    Returns:
        The model on the CPU, in evaluation mode.

    Raises:
        ValueError: If the file was not written by `biacnet export`.
    """
    checkpoint = torch.load(path, "cpu", weights_only=True)
    if "biacnet_jax" not in checkpoint:
        raise ValueError(f"{path} is not from `biacnet export`. Convert it, then export it.")
    model = TorchBIACNet(**checkpoint["biacnet_jax"]["twin"])
    model.load_state_dict(checkpoint["model_state"])
    return model.eval()


class TorchBIACNet(nn.Module):
    """Maps normalized images of shape (B, 3, H, W) to logits.

    Exported files store the arguments by name, so neither they nor the keys of `backbone` can be
    renamed.

    Args:
        num_classes: The number of logits.
        backbone: A ViT's `width`, `depth`, `heads` and `patch`, a ResNet's `blocks` (per stage)
            and `bottleneck`, or the `timm_name` and `timm_args` of `timm.create_model`.
        variant: "paper" or "released".
        steps: T, the number of communication steps.
        image_size: The input size of a ViT or a Swin, in pixels.
        dropout: The dropout rate before the classifier.
        global_stream: Whether to apply CBAM.
        local_stream: Whether to apply the depthwise separable convolution.
        communication: Whether the streams exchange messages.
        gate: Whether to fuse the streams with the gate.
        merge: The fusion without the gate: "mean", "sum" or "concatenate".
        class_token: Whether the classifier reads a ViT's class token.
        has_marker: Whether the state dict has the key that the reference implementation rejects,
            even if `variant` and `steps` are its own.
    """

    def __init__(
        self,
        num_classes: int,
        backbone: Mapping[str, Any],
        *,
        variant: str,
        steps: int,
        image_size: int = 224,
        dropout: float = 0.2,
        global_stream: bool = True,
        local_stream: bool = True,
        communication: bool = True,
        gate: bool = True,
        merge: str = "mean",
        class_token: bool = False,
        has_marker: bool = False,
    ) -> None:
        super().__init__()
        self.is_released, self.steps = variant == "released", steps if communication else 0
        self.class_token = class_token
        has_streams = global_stream or local_stream or communication or gate
        self.is_backbone_only = merge == "mean" and not has_streams
        self.backbone, channels = _create_backbone(backbone, image_size)
        streams = _create_container(
            global_attn=_create_cbam(channels) if global_stream else None,
            local_attn=_create_depthwise_separable(channels) if local_stream else None,
        )
        if self.steps:
            phi = (
                _create_pointwise(channels, channels // 4),
                nn.GELU(),
                _create_pointwise(channels // 4, channels),
            )
            streams.shared_proj = _create_container(project=nn.Sequential(*phi))
            streams.alpha, streams.beta = (nn.Parameter(torch.zeros(())) for _ in range(2))
        self.bice = _create_container(shared_bice=streams)
        if has_marker or not (self.is_released and steps == 1):
            # Prevents the reference implementation from loading weights that it would misapply.
            self.bice.register_buffer(f"{variant}_variant_steps", torch.tensor(steps))
        self.fusion = (
            _create_container(gate=nn.Sequential(_create_pointwise(2 * channels, channels)))
            if gate
            else None
        )
        self.merge = merge
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(channels * (1 + (merge == "concatenate")), num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def forward_features(self, images: Tensor) -> Tensor:
        features = self._forward_backbone(images)  # Eq. 6
        if not self.is_backbone_only:
            features = self._apply_pooled_norm(features)
        global_map, local_map = self._compute_streams(features)
        if self.is_released:
            coarse_global, coarse_local = (
                functional.interpolate(stream, features.shape[2:], mode="bilinear")
                for stream in self._compute_streams(functional.avg_pool2d(features, 2))
            )
            global_map, local_map = global_map + coarse_global, local_map + coarse_local
        concatenated = torch.cat([global_map, local_map], 1)
        if self.merge != "mean":
            return concatenated if self.merge == "concatenate" else global_map + local_map
        gate = self.fusion.gate(concatenated).sigmoid() if self.fusion else 0.5  # Eq. 12
        return gate * global_map + (1 - gate) * local_map  # Eq. 13

    def forward_head(self, fused: Tensor) -> Tensor:
        pooled = fused.mean((2, 3), keepdim=True)  # Eq. 14
        if self.is_backbone_only:
            pooled = self._apply_pooled_norm(pooled)
        return self.classifier(self.dropout(pooled.flatten(1)))  # Eq. 15

    def _forward_backbone(self, images: Tensor) -> Tensor:
        """Returns a feature map of shape (B, C, h, w). The class token is a 1×1 map."""
        backbone = self.backbone
        if isinstance(backbone, ResNet):
            return nn.Sequential(*backbone.children())[:-2](images)
        if isinstance(backbone, VisionTransformer):
            patches = backbone.conv_proj(images).flatten(2).mT  # (B, N, C)
            class_token = backbone.class_token.expand(len(images), -1, -1)
            return self._to_feature_map(backbone.encoder(torch.cat([class_token, patches], 1)), 1)
        features = backbone.forward_features(images)
        if features.ndim == 3:
            return self._to_feature_map(features, backbone.num_prefix_tokens)
        is_channels_last = getattr(backbone, "output_fmt", None) == "NHWC"  # Swin
        return features.permute(0, 3, 1, 2) if is_channels_last else features

    def _to_feature_map(self, tokens: Tensor, prefix_token_count: int) -> Tensor:
        tokens = tokens[:, :1] if self.class_token else tokens[:, prefix_token_count:]
        return tokens.mT.unflatten(2, (math.isqrt(tokens.shape[1]), -1))

    def _apply_pooled_norm(self, features: Tensor) -> Tensor:
        """Applies the LayerNorm that timm has between pooling and classifier, at each position."""
        if hasattr(self.backbone, "fc_norm"):  # ViT
            return self.backbone.fc_norm(features.movedim(1, -1)).movedim(-1, 1)
        head: Any = getattr(self.backbone, "head", None)
        return head.norm(features) if hasattr(head, "norm") else features  # ConvNeXt

    def _compute_streams(self, features: Tensor) -> tuple[Tensor, Tensor]:
        layers = self.bice.shared_bice
        global_map, local_map = (
            self._apply_global_stream(features),
            self._apply_local_stream(features),
        )
        for _ in range(self.steps):
            to_global = layers.alpha * layers.shared_proj.project(local_map)
            to_local = layers.beta * layers.shared_proj.project(global_map)
            if self.is_released:
                global_map = self._apply_global_stream(features + to_global)
                local_map = self._apply_local_stream(features + to_local)
            else:
                global_map, local_map = global_map + to_global, local_map + to_local  # Eq. 10, 11
        return global_map, local_map

    def _apply_global_stream(self, x: Tensor) -> Tensor:
        if (cbam := self.bice.shared_bice.global_attn) is None:
            return x
        scores = cbam.channel.mlp(x.mean((2, 3))) + cbam.channel.mlp(x.amax((2, 3)))
        x = scores.sigmoid()[:, :, None, None] * x  # Eq. 7
        pooled = torch.stack([x.mean(1), x.amax(1)], 1)
        return cbam.spatial.conv(pooled).sigmoid() * x  # Eq. 8

    def _apply_local_stream(self, x: Tensor) -> Tensor:
        if (local := self.bice.shared_bice.local_attn) is None:
            return x
        x = local.depthwise(x)
        return local.pointwise(functional.gelu(x) if self.is_released else x)  # Eq. 9


def _create_backbone(config: Mapping[str, Any], image_size: int) -> tuple[nn.Module, int]:
    """Returns the network and its channel count. torchvision's has an unused classifier."""
    if "timm_name" in config:
        network = _create_timm_model(config["timm_name"], config["timm_args"], image_size)
        return network, network.num_features
    if "blocks" in config:
        resnet = ResNet(Bottleneck if config["bottleneck"] else BasicBlock, list(config["blocks"]))
        return resnet, resnet.fc.in_features
    embed_dim = config["width"]
    vit = VisionTransformer(
        image_size,
        patch_size=config["patch"],
        num_layers=config["depth"],
        num_heads=config["heads"],
        hidden_dim=embed_dim,
        mlp_dim=4 * embed_dim,
    )
    return vit, embed_dim


def _create_timm_model(name: str, arguments: Mapping[str, Any], image_size: int) -> nn.Module:
    """`norm_eps` among the `arguments` stands for `norm_layer`, which a file cannot store."""
    import timm

    arguments = {**arguments, "num_classes": 0}
    if "norm_eps" in arguments and name.startswith("vit"):
        arguments["norm_layer"] = partial(nn.LayerNorm, eps=arguments.pop("norm_eps"))
    if timm.models.get_pretrained_cfg(name).fixed_input_size:
        arguments["img_size"] = image_size
    return timm.create_model(name, pretrained=False, **arguments)


def _create_cbam(channels: int) -> nn.Module:
    hidden = channels // 16
    mlp = (
        nn.Linear(channels, hidden, bias=False),
        nn.ReLU(),
        nn.Linear(hidden, channels, bias=False),
    )
    return _create_container(
        channel=_create_container(mlp=nn.Sequential(*mlp)),
        spatial=_create_container(conv=nn.Conv2d(2, 1, 7, padding="same", bias=False)),
    )


def _create_depthwise_separable(channels: int) -> nn.Module:
    return _create_container(
        depthwise=nn.Conv2d(channels, channels, 3, padding="same", groups=channels),
        pointwise=nn.Conv2d(channels, channels, 1),
    )


def _create_pointwise(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 1, bias=False)


def _create_container(**children: nn.Module | None) -> nn.Module:
    """Returns a module without `forward`, which only prefixes the keys of its children."""
    container = nn.Module()
    for name, child in children.items():
        setattr(container, name, child)
    return container
