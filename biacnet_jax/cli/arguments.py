"""The subcommands and their options."""

import logging
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from biacnet_jax import __version__
from biacnet_jax.cli import commands

_MODEL_HELP = "a run directory or a model directory"


def create_parser() -> ArgumentParser:
    root = ArgumentParser(
        prog="biacnet", description="BIAC-Net, a medical image classifier. For research only."
    )
    root.add_argument("--version", action="version", version=__version__)
    _add_logging_options(root)
    subparsers = root.add_subparsers(required=True, metavar="COMMAND")

    train = _add_command(subparsers, "train", commands.run_train)
    _add_config_options(train, "the run directory (default: runs/NAME)")
    check = _add_command(subparsers, "check", commands.run_check)
    _add_config_options(check, "the output directory (default: runs/NAME-check)")

    study = subparsers.add_parser("study", help="Run an ablation or a cross-validation.")
    _add_logging_options(study)
    studies = study.add_subparsers(required=True, metavar="ablation|crossval")
    _add_ablation_options(_add_command(studies, "ablation", commands.run_ablation))
    _add_crossval_options(_add_command(studies, "crossval", commands.run_crossval))

    _add_compare_options(_add_command(subparsers, "compare", commands.run_compare))
    _add_evaluate_options(_add_command(subparsers, "evaluate", commands.run_evaluate))
    _add_predict_options(_add_command(subparsers, "predict", commands.run_predict))
    _add_embed_options(_add_command(subparsers, "embed", commands.run_embed))
    _add_explain_options(_add_command(subparsers, "explain", commands.run_explain))
    _add_convert_options(_add_command(subparsers, "convert", commands.run_convert))
    _add_export_options(_add_command(subparsers, "export", commands.run_export))
    return root


def _add_command(subparsers: Any, name: str, run: Callable[[Namespace], None]) -> ArgumentParser:
    parser = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(command=run)
    parser.add_argument(
        "--import",
        dest="import_paths",
        metavar="FILE.py",
        action="append",
        default=[],
        type=Path,
        help="first run this Python file, to register a custom backbone; may be repeated",
    )
    _add_logging_options(parser)
    return parser


def _add_logging_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("logging").add_mutually_exclusive_group()
    # Without SUPPRESS, a subcommand's default would override a flag given before the subcommand.
    options: dict[str, Any] = {"dest": "log_level", "action": "store_const", "default": SUPPRESS}
    quiet_help = "print only results, warnings and errors"
    group.add_argument("-q", "--quiet", const=logging.WARNING, help=quiet_help, **options)
    verbose_help = "also print debug messages"
    group.add_argument("-v", "--verbose", const=logging.DEBUG, help=verbose_help, **options)


def _add_data_options(parser: ArgumentParser, output_help: str) -> None:
    parser.add_argument(
        "--data", metavar="PATH", help="a directory, a zip archive, a MedMNIST .npz, or tfds:NAME"
    )
    parser.add_argument(
        "--labels",
        metavar="TABLE",
        action="append",
        help="a label table; may be repeated, with one table per split",
    )
    parser.add_argument("--out", metavar="DIR", help=output_help)
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="override a config key, such as data.label_column=dx; may be repeated",
    )


def _add_config_options(parser: ArgumentParser, output_help: str) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE|NAME",
        help="a .py or .yaml file, or demo, fast, kvasir, kvasir_v2, isic2018, paper/…",
    )
    _add_data_options(parser, output_help)


def _add_model_options(
    parser: ArgumentParser, metavar: str = "MODEL", model_help: str = _MODEL_HELP
) -> None:
    parser.add_argument("model", metavar=metavar, help=model_help)
    parser.add_argument(
        "--precision",
        choices=("float32", "bfloat16", "auto"),
        default="float32",
        help="default: float32, whose predictions do not depend on the hardware",
    )


def _add_flips_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--flips",
        action="store_true",
        help="test-time augmentation (TTA): average over each image and its three flips",
    )


def _add_study_options(parser: ArgumentParser, name: str) -> None:
    _add_config_options(parser, f"the study directory (default: runs/NAME-{name})")
    parser.add_argument(
        "--job", metavar="I/N", default="0/1", help="train only shard I of the runs, of N shards"
    )


def _add_ablation_options(parser: ArgumentParser) -> None:
    _add_study_options(parser, "ablation")
    parser.add_argument(
        "--rows",
        metavar="FILE|NAME",
        default="paper",
        help="a .yaml file, or paper (the default), steps, strengths, fusion, variants, splits",
    )
    parser.add_argument("--seeds", metavar="N", type=int, default=3, help="default: 3")
    parser.add_argument(
        "--split",
        choices=("test", "val"),
        default="test",
        help="the split to report (default: test); use val to tune hyperparameters",
    )


def _add_crossval_options(parser: ArgumentParser) -> None:
    _add_study_options(parser, "crossval")
    parser.add_argument("--folds", metavar="K", type=int, default=5, help="default: 5")


def _add_compare_options(parser: ArgumentParser) -> None:
    parser.add_argument("sources", metavar="RUN|PREDICTIONS.csv", nargs="+")
    parser.add_argument("--out", metavar="FILE.json", help="also write the result to a new file")


def _add_evaluate_options(parser: ArgumentParser) -> None:
    _add_model_options(parser)
    _add_data_options(parser, "the output directory for the report and the metrics")
    parser.add_argument(
        "--by",
        metavar="COLUMN",
        action="append",
        default=[],
        help="subgroup analysis by this column of the label table, such as sex; may be repeated",
    )
    _add_flips_option(parser)


def _add_images_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "images", metavar="IMAGE|DIR", nargs="+", type=Path, help="searches directories recursively"
    )


def _add_predict_options(parser: ArgumentParser) -> None:
    _add_model_options(parser)
    _add_images_argument(parser)
    parser.add_argument("--out", metavar="FILE.csv", type=Path, help="default: standard output")
    _add_flips_option(parser)


def _add_checkpoint_options(parser: ArgumentParser) -> None:
    parser.add_argument("--mean", metavar="R,G,B", help="the normalization mean used in training")
    parser.add_argument("--std", metavar="R,G,B", help="the standard deviation; requires --mean")
    parser.add_argument(
        "--backbone-args",
        metavar="NAME=VALUE,...",
        help="backbone arguments that the checkpoint does not state, such as num_heads=12",
    )


def _add_embed_options(parser: ArgumentParser) -> None:
    model_help = f"{_MODEL_HELP}, or a backbone's name, repository or weights file"
    _add_model_options(parser, "MODEL|BACKBONE", model_help)
    _add_images_argument(parser)
    parser.add_argument(
        "--out", metavar="FILE.npz", required=True, help="holds the arrays paths and embeddings"
    )
    parser.add_argument(
        "--image-size", metavar="N", type=int, help="a backbone's input size (default: its own)"
    )
    _add_checkpoint_options(parser)
    _add_flips_option(parser)


def _add_explain_options(parser: ArgumentParser) -> None:
    _add_model_options(parser)
    parser.add_argument("images", metavar="IMAGE|DIR", nargs="*", help="default: the test split")
    parser.add_argument("--out", metavar="DIR", required=True, help="a new output directory")
    parser.add_argument("--masks", metavar="DIR", help="lesion masks, named like their images")
    parser.add_argument(
        "--layer",
        choices=("auto", "attention", "fused", "global", "local", "backbone"),
        default="auto",
        help="fused is the paper's; default: attention for a ViT of the paper variant, else fused",
    )
    parser.add_argument(
        "--method",
        choices=("auto", "gradcam", "gradcam++"),
        default="auto",
        help="for a feature map; default: gradcam, or gradcam++ for the released variant",
    )
    parser.add_argument(
        "--class", dest="target", metavar="NAME", help="the target class (default: the prediction)"
    )
    parser.add_argument(
        "--percentile",
        metavar="P",
        type=float,
        default=85,
        help="the heatmap's threshold for the region of interest (default: 85)",
    )
    parser.add_argument(
        "--deletion",
        metavar="N",
        type=int,
        help="images for the deletion curves, at 17 predictions each (default: 16; 0 with --masks)",
    )


def _add_convert_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="PATH|HUB_NAME",
        help="a .pth, .bin or .safetensors file, its directory, or a name such as resnet50 or "
        "google/vit-base-patch16-224",
    )
    parser.add_argument("--out", metavar="DIR", required=True, help="a new model directory")
    parser.add_argument(
        "--classes",
        metavar="A,B,...",
        help="class names in the checkpoint's order, which is that of its sorted class directories",
    )
    parser.add_argument(
        "--variant",
        choices=("paper", "released"),
        help="default: released, as in the reference implementation",
    )
    parser.add_argument(
        "--image-size",
        metavar="N",
        type=int,
        help="the input size, if the tensors do not fix it (default: the config's, or 224)",
    )
    _add_checkpoint_options(parser)


def _add_export_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("--format", choices=("pth", "stablehlo"), default="pth")
    parser.add_argument("--out", metavar="FILE", required=True, help="a new file")
