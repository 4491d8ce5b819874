"""One function per subcommand, from parsed options to printed result. Docstrings are the help."""

import re
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import biacnet_jax as biacnet
from biacnet_jax.errors import UserError
from biacnet_jax.utils.console import print_result

if TYPE_CHECKING:
    from biacnet_jax.experiments.study import StudyResult

# The keys of `DataConfig` that locate and label the examples. The model fixes the others.
_SOURCE_KEYS = (
    *("dataset", "path", "labels", "file_column", "label_column", "group_column"),
    *("split_column", "url", "sha256", "folder_suffix", "default_label"),
    *("class_level", "mask_directories", "group_pattern"),
)


def run_train(options: Namespace) -> None:
    """Train a model and test it. The same command resumes an unfinished run."""
    from biacnet_jax.metrics.formatting import format_metrics

    config, overrides = _load_config(options), _parse_overrides(options)
    result = biacnet.train(config, options.out, explicit_keys=overrides)
    location = f"The model and its results are in {result.folder}; start at report.html"
    print_result(format_metrics(result.metrics), location)


def run_check(options: Namespace) -> None:
    """Audit a dataset: classes, groups, duplicates, leakage and shortcuts."""
    result = biacnet.check(_load_config(options), options.out)
    print_result(result.text, f"The findings and contact sheets are in {result.folder}")
    if result.obstacles:
        raise UserError("\n".join(["Training would stop.", *result.obstacles]))


def run_ablation(options: Namespace) -> None:
    """Train several configs with several seeds, on one split."""
    settings = options.rows, options.seeds, options.split, _parse_job(options.job)
    config, overrides = _load_config(options), _parse_overrides(options)
    _print_study(biacnet.ablation(config, options.out, *settings, explicit_keys=overrides))


def run_crossval(options: Namespace) -> None:
    """Run k-fold cross-validation, stratified by class and grouped by patient or lesion."""
    settings = options.folds, _parse_job(options.job)
    config, overrides = _load_config(options), _parse_overrides(options)
    _print_study(biacnet.crossval(config, options.out, *settings, explicit_keys=overrides))


def run_compare(options: Namespace) -> None:
    """Test whether runs, or other tools' predictions, differ on the same test images."""
    from biacnet_jax.experiments.compare import format_comparison

    print_result(format_comparison(biacnet.compare(options.sources, options.out)))


def run_evaluate(options: Namespace) -> None:
    """Evaluate a model on its run's test split, or on an external test set."""
    from biacnet_jax.metrics.formatting import format_metrics

    overrides = _parse_overrides(options)
    source_keys = {f"data.{key}" for key in _SOURCE_KEYS}
    for key in overrides:
        if key not in source_keys and not key.startswith("explain."):
            raise UserError(
                f"{key} is fixed by the model. evaluate takes only the explain keys, and these "
                f"data keys: {', '.join(_SOURCE_KEYS)}."
            )
    # Without images, a table only provides the columns for --by.
    has_only_table = overrides.keys() & source_keys == {"data.labels"}
    if has_only_table and not options.by:
        raise UserError("--labels needs --data for its images, or --by for one of its columns.")
    table = overrides.pop("data.labels") if has_only_table else None
    config = biacnet.Config().override(overrides)
    metrics = biacnet.evaluate(
        options.model,
        config.data if overrides.keys() & source_keys else None,
        options.out,
        options.precision,
        by=options.by,
        table=table,
        flips=options.flips,
        explain=config.explain if overrides.keys() - source_keys else None,
    )
    print_result(format_metrics(metrics))
    if options.out:
        print_result(f"The report is {Path(options.out, 'report.html')}")


def run_predict(options: Namespace) -> None:
    """Write each image's predicted class and probabilities as CSV."""
    biacnet.predict(options.model, options.images, options.out, options.precision, options.flips)


def run_embed(options: Namespace) -> None:
    """Write each image's pooled features, from a model or a pretrained backbone."""
    biacnet.embed(
        options.model,
        options.images,
        options.out,
        options.precision,
        options.flips,
        mean=options.mean,
        std=options.std,
        image_size=options.image_size,
        backbone_args=options.backbone_args,
    )


def run_explain(options: Namespace) -> None:
    """Compute heatmaps (saliency maps), and evaluate them against masks or by deletion."""
    from biacnet_jax.explainability.summary import format_saliency_metrics

    summary = biacnet.explain(
        options.model,
        options.images,
        options.out,
        masks=options.masks,
        precision=options.precision,
        layer=options.layer,
        method=options.method,
        target=options.target,
        percentile=options.percentile,
        deletion=options.deletion,
    )
    print_result(format_saliency_metrics(summary), f"The figures and heatmaps are in {options.out}")


def run_convert(options: Namespace) -> None:
    """Convert a PyTorch checkpoint, or a classifier on the hub, to a model directory."""
    result = biacnet.convert(
        options.source,
        options.out,
        classes=options.classes,
        variant=options.variant,
        mean=options.mean,
        std=options.std,
        image_size=options.image_size,
        backbone_args=options.backbone_args,
    )
    heading = f"Converted {result.description.origin} to {options.out}"
    print_result(heading, *map(str, result.decisions))


def run_export(options: Namespace) -> None:
    """Export a model as a PyTorch checkpoint in the reference format, or as StableHLO."""
    instructions = biacnet.export(options.model, options.out, options.format)
    print_result(f"Exported {options.model} to {options.out}", *instructions)


def _parse_overrides(options: Namespace) -> dict[str, Any]:
    """Returns the config keys that --data, --labels and --set give, with their values."""
    labels = options.labels[0] if len(options.labels or ()) == 1 else options.labels
    paths = {"data.path": options.data, "data.labels": labels}
    overrides = {key: path for key, path in paths.items() if path is not None}
    for setting in options.set:
        key, separator, value = (part.strip() for part in setting.partition("="))
        if not separator:
            raise UserError(f"--set {setting} has no value. Write it as --set KEY=VALUE.")
        overrides[key] = None if value.lower() in ("none", "null") else value
    return overrides


def _load_config(options: Namespace) -> "biacnet.Config":
    config = biacnet.load_config(options.config) if options.config else biacnet.Config()
    return config.override(_parse_overrides(options))


def _parse_job(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise UserError(f"--job cannot be {text}. Pass the job index and the job count, as in 2/6.")
    return int(match[1]), int(match[2])


def _print_study(result: "StudyResult") -> None:
    if result.table:
        print_result(str(result.table), f"The table and its plot are in {result.folder}")
    else:
        print_result("This job's runs are finished. The last job to finish writes the table.")
