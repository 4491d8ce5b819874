"""Suggests a config key for an unknown one: from its name in other libraries, or its spelling.

The names are those of timm, transformers, Lightning, MONAI and torchvision. They appear only in
error messages, and none is accepted as an alias.
"""

import difflib
import re
from collections.abc import Collection
from typing import NamedTuple

_MIN_SIMILARITY = 0.8


class _Suggestion(NamedTuple):
    key: str | None
    """None if no config key has that meaning."""
    remark: str = ""


# By config key: the other names, separated by spaces. A name with a dot needs that section.
_SYNONYMS = {
    "name": "run_name experiment experiment_name",
    "out": "output output_dir out_dir save_dir log_dir default_root_dir",
    "model.backbone": "model model.name model_name model_name_or_path arch architecture encoder "
    "weights pretrained_path initial_checkpoint",
    "model.backbone_args": "model_args model_kwargs backbone_kwargs",
    "model.image_size": "img_size input_size resolution spatial_size crop_size train_crop_size",
    "model.num_classes": "num_labels n_classes out_channels",
    "model.dropout": "drop drop_rate dropout_rate dropout_prob classifier_dropout",
    "data.dataset": "data.name dataset_name",
    "data.path": "data data_dir data_path data_root root root_dir",
    "data.labels": "csv labels_csv label_file annotations",
    "data.folds": "num_folds n_folds n_splits nfolds kfold k_folds",
    "data.split_seed": "data.seed data.random_state",
    "data.mean": "image_mean",
    "data.std": "image_std",
    "augment.crop_area": "scale crop_scale",
    "augment.crop_ratio": "ratio aspect_ratio",
    "augment.horizontal_flip": "hflip hflip_prob random_horizontal_flip",
    "augment.vertical_flip": "vflip vflip_prob random_vertical_flip",
    "augment.rotation": "degrees rotate random_rotation",
    "augment.grey": "gray grayscale greyscale grayscale_prob random_grayscale",
    "augment.erase": "reprob re_prob random_erase random_erasing random_erase_prob",
    "augment.mixup": "mixup_prob",
    "augment.cutmix": "cutmix_prob",
    "train.epochs": "num_epochs n_epochs max_epochs num_train_epochs",
    "train.batch_size": "bs global_batch_size train_batch_size",
    "train.rematerialise": "gradient_checkpointing grad_checkpointing activation_checkpointing "
    "use_checkpoint remat rematerialize",
    "train.learning_rate": "lr base_lr max_lr peak_lr",
    "train.layer_decay": "llrd layerwise_lr_decay layer_lr_decay lr_layer_decay",
    "train.schedule": "sched scheduler lr_schedule lr_scheduler lr_scheduler_type",
    "train.warmup": "warmup_ratio warmup_fraction pct_start",
    "train.step_epochs": "decay_epochs step_size lr_step_size",
    "train.step_factor": "decay_rate lr_gamma",
    "train.weight_decay": "wd",
    "train.clip_norm": "clip_grad clip_grad_norm grad_clip gradient_clipping gradient_clip_val "
    "max_grad_norm",
    "train.stochastic_depth": "drop_path drop_path_rate drop_path_prob stochastic_depth_prob",
    "train.trainable_blocks": "trainable_layers trainable_backbone_layers trainable_stages "
    "unfreeze_blocks unfreeze_layers unfrozen_blocks finetune_blocks",
    "train.patch_dropout": "patch_drop patch_drop_rate token_dropout",
    "train.views": "num_views n_views num_augmentations",
    "train.feature_cache": "cache_features precompute_features cache_embeddings",
    "train.seed": "random_seed random_state",
    "train.evaluate_test": "do_predict",
    "train.workers": "num_workers n_workers dataloader_num_workers",
    "train.precision": "dtype amp_dtype",
}

# The nearest key, if any, and how its meaning differs.
_RELATED_NAMES = {
    _Suggestion(
        "train.micro_batch_size",
        "For gradient accumulation, set train.batch_size to the effective batch size, and this key "
        "to the number of images per device and micro-batch.",
    ): "grad_accum grad_accum_steps gradient_accumulation gradient_accumulation_steps "
    "accumulate_grad_batches accumulation_steps accum_iter",
    _Suggestion(
        "train.batch_size", "It is the total over all devices."
    ): "per_device_batch_size per_device_train_batch_size",
    _Suggestion(
        "train.epochs", "The length of a run is given in epochs."
    ): "train.steps max_steps num_steps total_steps train_steps max_iters",
    _Suggestion(
        "train.warmup", "It is a fraction of all steps, not a count."
    ): "warmup_steps warmup_epochs lr_warmup_epochs num_warmup_steps",
    _Suggestion(
        "train.precision", "Set it to bfloat16 for mixed precision; float16 is not supported."
    ): "amp use_amp autocast mixed_precision bf16 fp16",
    _Suggestion(
        "train.device", "It is auto, cpu, cuda or cuda:N."
    ): "accelerator devices gpu gpus use_cpu",
    _Suggestion(
        "train.small_steps",
        "It is the fraction of steps with smaller images, whose size is train.small_size.",
    ): "progressive_resizing progressive_resize",
    _Suggestion(
        "train.balance", "It is the exponent of class-balanced sampling, from 0 to 1."
    ): "sampler weighted_sampler weighted_random_sampler balanced_sampler balanced_sampling "
    "class_balanced_sampling oversample oversampling",
    _Suggestion(
        "train.class_weight_power",
        "It is the exponent of inverse-frequency weights in the loss, not a list of weights.",
    ): "class_weight class_weights weighted_loss loss_weights",
    _Suggestion(
        "train.freeze_epochs", "It is the number of epochs with a frozen backbone."
    ): "freeze_backbone_epochs frozen_epochs",
    _Suggestion(
        "train.trainable_blocks",
        "Set it to 0 to freeze the whole backbone; train.freeze_epochs freezes it only at first.",
    ): "freeze freeze_backbone freeze_encoder linear_probe linear_probing linear_eval head_only",
    _Suggestion(
        "train.trainable_blocks", "It counts the last blocks, which train, not the frozen ones."
    ): "freeze_layers frozen_layers freeze_blocks frozen_blocks frozen_stages freeze_at",
    _Suggestion(
        "train.trainable_blocks", "It trains only the last blocks. Adapters are not supported."
    ): "lora lora_rank lora_r use_lora peft",
    _Suggestion(
        "train.checkpoint_minutes", "The interval between checkpoints is given in minutes."
    ): "save_steps save_every save_strategy checkpoint_every checkpoint_interval every_n_epochs",
    _Suggestion("augment.enabled", "Set it to false for no augmentation."): "no_aug augmentation",
    _Suggestion(
        "augment.horizontal_flip", "The other axis has augment.vertical_flip."
    ): "flip flip_prob random_flip augment.flips",
    _Suggestion(
        "augment.brightness", "Color jitter also has the keys contrast, saturation and hue."
    ): "color_jitter jitter",
    _Suggestion(
        "augment.blur", "It is true or false, and applies to every image."
    ): "gaussian_blur gaussian_blur_prob blur_prob",
    _Suggestion(
        "augment.mixup", "It is the probability per batch; alpha is augment.mixup_alpha."
    ): "mixup",
    _Suggestion(
        "augment.cutmix", "It is the probability per batch; alpha is augment.cutmix_alpha."
    ): "cutmix",
    _Suggestion(
        None, "For test-time augmentation, pass --flips to predict or evaluate."
    ): "tta test_time_augmentation flips",
    _Suggestion(
        None,
        "The architecture follows from model.backbone, such as vit_small_patch14_dinov2. To change "
        "one of its arguments, set model.backbone_args, such as num_heads=12.",
    ): "patch_size depth depths embed_dim hidden_size num_heads num_layers mlp_ratio act_layer "
    "init_values reg_tokens num_register_tokens window_size growth_rate",
    _Suggestion(
        None, "The backbone has no dropout; train.stochastic_depth regularizes it."
    ): "attn_drop attn_drop_rate proj_drop_rate attention_dropout hidden_dropout_prob",
    _Suggestion(
        None, "The best epoch is always selected by validation macro-F1."
    ): "monitor eval_metric metric_for_best_model",
    _Suggestion(
        None, "A generated split is 70/10/20. For other sizes, give a split column or directories."
    ): "val_split val_size val_fraction test_size test_split train_size split_ratio",
    _Suggestion(
        None, "Every image is converted to three channels."
    ): "in_chans in_channels num_channels",
    _Suggestion(
        "model.class_token", "Without it, the feature map is average-pooled."
    ): "global_pool pooling",
    _Suggestion("augment.mixup_alpha", "CutMix has augment.cutmix_alpha."): "augment.alpha",
    _Suggestion(None, "The classes are taken from the labels."): "classes class_names id2label",
    _Suggestion(
        None, "The batch size for evaluation is chosen automatically."
    ): "eval_batch_size val_batch_size validation_batch_size per_device_eval_batch_size",
    _Suggestion(
        None, "To resume a run, repeat its command."
    ): "resume resume_from_checkpoint ckpt_path",
    _Suggestion(
        None, "The optimizer is always AdamW, with betas 0.9 and 0.999 and epsilon 1e-8."
    ): "opt optim optimizer momentum betas beta1 beta2 eps epsilon opt_eps opt_betas adam_beta1 "
    "adam_beta2 adam_epsilon",
    _Suggestion(
        None, "The loss is always cross-entropy, without label smoothing."
    ): "loss criterion focal_loss smoothing label_smoothing label_smoothing_factor",
    _Suggestion(
        None, "Early stopping is not supported: every epoch runs, and the best one is kept."
    ): "early_stopping early_stopping_patience patience",
    _Suggestion(
        None, "An exponential moving average of the weights is not supported."
    ): "ema ema_decay model_ema model_ema_decay use_ema",
    _Suggestion(
        None, "The warmup starts from zero, and the cosine schedule ends at zero."
    ): "min_lr lr_min eta_min warmup_lr",
    _Suggestion(
        None, "Augmentation policies are not supported: each operation has its own augment key."
    ): "aa auto_augment rand_augment trivial_augment augmix",
}

_SUGGESTIONS = {
    name: suggestion
    for suggestion, names in [
        *((_Suggestion(key), names) for key, names in _SYNONYMS.items()),
        *_RELATED_NAMES.items(),
    ]
    for name in names.split()
}


def format_unknown_key_message(key: str, known_keys: Collection[str]) -> str:
    """Returns the error message for `key`, with the remedy. `known_keys` have their sections."""
    if suggestion := _find_suggestion(key, known_keys):
        question = f"Did you mean {suggestion.key}?" if suggestion.key else ""
        remedy = f"{question} {suggestion.remark}".strip()
    elif section_keys := [x for x in known_keys if x.startswith(f"{key.split('.')[0]}.")]:
        remedy = f"Choose from: {', '.join(section_keys)}."
    else:
        remedy = "docs/config.md lists all keys."
    return f"There is no config key {key}. {remedy}"


def _find_suggestion(key: str, known_keys: Collection[str]) -> _Suggestion | None:
    """Matches the last part of `key`, since other libraries group their settings differently."""
    if key in _SUGGESTIONS:
        return _SUGGESTIONS[key]
    candidates = {_normalize_name(x): _Suggestion(x) for x in known_keys}
    candidates |= {_normalize_name(name): x for name, x in _SUGGESTIONS.items() if "." not in name}
    name, prefix = _normalize_name(key), key.rpartition(".")[0] + "."
    matches = difflib.get_close_matches(name, candidates, cutoff=_MIN_SIMILARITY)
    if name not in candidates:
        # A mere suffix, as `gamma` is of `lr_gamma`, is another name and not a misspelling.
        matches = [match for match in matches if not match[2:].endswith(name)]
        # Among the remaining matches, prefer those in the given section.
        matches.sort(key=lambda match: not (candidates[match].key or prefix).startswith(prefix))
    return candidates[matches[0]] if matches else None


def _normalize_name(key: str) -> str:
    return re.sub(r"[\s_-]", "", key.rpartition(".")[2].lower())
