from dataclasses import replace

import numpy as np
import pytest

from biacnet_jax import UserError
from biacnet_jax.models.backbones.swin import SWIN_CONFIGS
from biacnet_jax.models.backbones.swin_windows import WindowLayout, resample_bias_table
from biacnet_jax.models.weights import get_weight_shapes, resample_weights
from tests.models import hierarchical_helpers as helpers
from tests.models.hierarchical_helpers import CPU_OPTIONS, make_backbone_model_config

SWIN_TINY = "swin_tiny_patch4_window7_224"


def make_config(image_size=64, **arguments):
    defaults = {"depths": (2, 2, 2, 1), "embed_dim": 6, "num_heads": (1, 2, 3, 4), "window_size": 4}
    return make_backbone_model_config(SWIN_TINY, image_size, defaults | arguments)


@pytest.mark.parametrize(
    ("image_size", "expected"),
    [
        (224, [(56, 7, 3), (28, 7, 3), (14, 7, 3), (7, 7, 0)]),
        (103, [(25, 7, 3), (13, 7, 3), (7, 7, 0), (4, 4, 0)]),
    ],
)
def test_window_shrinks_and_is_not_shifted_if_the_map_fits_into_it(image_size, expected):
    layouts = [SWIN_CONFIGS[SWIN_TINY].get_window_layout(image_size, x, 1) for x in range(4)]
    assert layouts == [WindowLayout(*x) for x in expected]


def test_merging_inverts_a_shifted_and_padded_partition():
    layout, x = WindowLayout(5, 3, 1), np.arange(25.0).reshape(1, 5, 5, 1)
    windows = layout.partition_map(x)
    assert windows[0, 0, :, 0].tolist() == [6, 7, 8, 11, 12, 13, 16, 17, 18]
    np.testing.assert_array_equal(layout.merge_windows(windows), x)


def test_attention_bias_has_the_offset_of_each_pair_and_masks_wrapped_positions():
    table = np.arange(9, dtype=np.float32)[:, None]
    bias = WindowLayout(4, 2, 1).compute_attention_bias(table)[:, 0]
    unmasked = np.array([[4, 3, 1, 0], [5, 4, 2, 1], [7, 6, 4, 3], [8, 7, 5, 4]])
    np.testing.assert_array_equal(bias[0], unmasked)
    np.testing.assert_array_equal(bias[3], unmasked - 100 * (1 - np.eye(4)))


def test_bfloat16_cpu_step_has_only_bfloat16_matmuls():
    helpers.assert_matmuls_use_bfloat16(make_config(depths=(2, 1, 1, 1)))


def test_keys_of_the_original_repository_are_renamed_and_buffers_dropped():
    key_mapping = SWIN_CONFIGS[SWIN_TINY].key_mapping
    table_key = "layers.0.blocks.1.attn.relative_position_bias_table"
    expected_keys = {
        table_key: table_key,
        "layers.0.downsample.reduction.weight": "layers.1.downsample.reduction.weight",
        "layers.1.downsample.reduction.weight": "layers.2.downsample.reduction.weight",
        "layers.2.downsample.norm.bias": "layers.3.downsample.norm.bias",
        "head.bias": "head.fc.bias",
    }
    buffers = ["layers.0.blocks.1.attn_mask", "layers.0.blocks.1.attn.relative_position_index"]
    normalized = key_mapping.normalize_state_dict({key: key for key in [*expected_keys, *buffers]})
    assert normalized == {new_key: key for key, new_key in expected_keys.items()}
    assert key_mapping.normalize_state_dict(normalized) == normalized


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"image_size": 31}, "image_size=31 is too small for a Swin. Use 32 or more"),
        ({"num_heads": (4, 4, 4, 4)}, r"must divide .* \[6, 12, 24, 48\]"),
        ({"num_heads": (1, 2)}, "num_heads in model.backbone_args must be four positive"),
        ({"window_size": 0}, "window_size in model.backbone_args cannot be 0"),
    ],
)
def test_invalid_architecture_raises_user_error(changes, expected):
    with pytest.raises(UserError, match=expected):
        get_weight_shapes(make_config(**changes))


@pytest.mark.peer
@pytest.mark.parametrize(
    ("image_size", "window_size"),
    [
        (128, 4),  # Whole windows in every stage.
        (103, 3),  # A partial patch, padded windows, and odd maps before patch merging.
        (32, 7),  # Padding wider than the shift, then windows of 4, 2 and 1.
    ],
)
def test_logits_match_timm(image_size, window_size):
    helpers.assert_logits_match_timm(make_config(image_size, window_size=window_size))


@pytest.mark.peer
@pytest.mark.parametrize(("old_size", "size"), [(7, 5), (12, 7), (7, 1), (5, 7), (2, 12), (1, 3)])
def test_resampled_bias_table_matches_timm(old_size, size):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    table = np.random.default_rng(0).standard_normal(((2 * old_size - 1) ** 2, 3), np.float32)
    expected = timm.layers.resize_rel_pos_bias_table(
        torch.from_numpy(table), (size, size), ((2 * size - 1) ** 2, 3)
    )
    np.testing.assert_allclose(resample_bias_table(table, size), expected, atol=1e-5)


@pytest.mark.peer
def test_resampled_weights_match_those_that_timm_loads_for_another_size():
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    source, config = make_config(128), make_config(40)
    weights = helpers.make_weights(source)
    state_dict = {
        k: torch.tensor(x) for k, x in helpers.to_timm_state_dict(source, weights).items()
    }
    filter_checkpoint = timm.models.swin_transformer.checkpoint_filter_fn
    expected = filter_checkpoint(state_dict, helpers.create_timm_model(config))
    for key, actual in helpers.to_timm_state_dict(
        config, resample_weights(config, weights)
    ).items():
        np.testing.assert_allclose(actual, expected[key], atol=1e-5, err_msg=key)


@pytest.mark.peer
@pytest.mark.parametrize("name", SWIN_CONFIGS)
def test_registered_layout_matches_timm(name):
    helpers.assert_layout_matches_timm(
        make_backbone_model_config(name, int(name[-3:])), epsilon=1e-5
    )


@pytest.mark.peer
@pytest.mark.parametrize("name", [x for x, y in SWIN_CONFIGS.items() if y.embed_dim <= 128])
def test_registered_logits_match_timm(name):
    helpers.assert_logits_match_timm(make_backbone_model_config(name, 32), name)


@pytest.mark.peer
def test_gradients_with_drop_path_and_remat_match_timm():
    config = make_config(72, depths=(2, 1, 2, 1))
    helpers.assert_gradients_match_timm(config, replace(CPU_OPTIONS, remat=True))
