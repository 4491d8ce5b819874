"""The `data` section of the config."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from biacnet_jax.config.validation import (
    CapturePattern,
    Color,
    PathString,
    PositiveColor,
    PositiveInt,
    Seed,
    UnitScale,
    WindowBounds,
    config_section,
)
from biacnet_jax.errors import UserError
from biacnet_jax.utils.files import check_outside_data

TFDS_PREFIX = "tfds:"


@config_section("data.")
class DataConfig:
    """The dataset, its labels, its splits and its normalization.

    Raises:
        UserError: A key is unknown, a value is invalid, or two settings conflict.
    """

    dataset: Literal["folder", "kvasir", "kvasir_v2", "isic2018", "isic2018_test", "synthetic"] = (
        "folder"
    )
    """Dataset: `folder` for your own data at `path`, [a public
    dataset](data.md#public-datasets), or `synthetic`."""
    path: PathString | None = None
    """Path of the dataset. `--data` sets it."""
    labels: PathString | tuple[PathString, ...] | None = None
    """[Label table](label_tables.md), or one table per split. `--labels` sets it."""
    file_column: str | None = None
    """File name column of the label table. If unset, it is inferred."""
    label_column: str | None = None
    """Label column, or several one-hot columns separated by commas. If unset, it is inferred; if
    empty, the class directories give the labels."""
    default_label: Annotated[str, Field(min_length=1)] | None = None
    """Label of the rows in which every one-hot column is 0."""
    group_column: str | None = None
    """Group column, with patient or lesion IDs. If unset, it is inferred; if empty, none is
    used."""
    split_column: str | None = None
    """Split column, with the values train, val and test. If unset, it is inferred; if empty, none
    is used."""
    class_level: PositiveInt | None = None
    """[Directory level](data.md#class-directories) that holds the classes, counted from 1. If
    unset, it is inferred."""
    mask_directories: str | None = None
    """Mask directories, whose images are not examples: names separated by commas. If unset, they
    are inferred; if empty, there are none."""
    group_pattern: CapturePattern | None = None
    """Regular expression whose first capture in an image's path is its [group](data.md#groups). If
    unset, it is inferred; if empty, paths define no groups."""
    window: WindowBounds | None = None
    """Intensity window: the values for black and white in [DICOM and high-bit-depth
    images](images.md). If unset, it is a DICOM file's own window, or a range fitted on the training
    split."""
    skip_unreadable: bool = False
    """Skip and list the unreadable files. If false, they are an error."""
    url: Annotated[str, Field(pattern="^https?://")] | None = None
    """Download URL of [a mirror or another release](data.md#public-datasets) of a public
    dataset."""
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None
    """SHA-256 checksum of the archive at `url`."""
    split_by: Literal["group", "image"] = "group"
    """Unit of splitting. `group` keeps each lesion, patient, video or set of duplicates in one
    split; `image` lets them leak across splits."""
    split_seed: Seed = 0
    """Random seed of the split. It is independent of `train.seed`, so that runs with different
    seeds have the same test split."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Number of [cross-validation](studies.md#cross-validation) folds."""
    fold: PositiveInt = 1
    """Cross-validation fold that is the test split, counted from 1."""
    mean: Annotated[Color, UnitScale] | None = None
    """Normalization mean: three numbers from 0 to 1. If unset, it is that of the pretrained
    weights."""
    std: Annotated[PositiveColor, UnitScale] | None = None
    """Normalization standard deviation: three numbers from 0 to 1. If unset, it is that of the
    pretrained weights."""
    statistics: bool = False
    """Dataset statistics: compute the normalization from the training split, which overrides `mean`
    and `std`."""
    statistics_images: PositiveInt | None = 2000
    """Size of the seeded sample for `statistics`, or `none` for all training images."""
    folder_suffix: str | None = None
    """Suffix that selects among several split directories: `kvasir` selects `train_kvasir/` and
    `test_kvasir/`. A plain `train/` takes precedence."""

    def __post_init__(self) -> None:
        if self.fold > (self.folds or 1):
            raise UserError(
                f"data.fold cannot be {self.fold}. Set data.folds to at least {self.fold}."
            )

    @property
    def label_paths(self) -> tuple[str, ...]:
        """The value of `labels` as a tuple, which may be empty."""
        return (self.labels,) if isinstance(self.labels, str) else self.labels or ()

    def resolve_paths(self) -> Self:
        """Returns a copy in which `path` and `labels` are absolute."""
        tables = tuple(map(_resolve_data_path, self.label_paths))
        labels = tables[0] if len(tables) == 1 else tables or None
        path = self.path and _resolve_data_path(self.path)
        return dataclasses.replace(self, path=path, labels=labels)

    def check_output_outside_data(self, output_path: Path) -> None:
        """Checks that writing an output leaves the dataset unchanged.

        Args:
            output_path: The file or directory that is about to be written.

        Raises:
            UserError: `output_path` is inside `path`.
        """
        if self.path:
            check_outside_data(output_path, Path(self.path.removeprefix(TFDS_PREFIX)).expanduser())


def _resolve_data_path(path: str) -> str:
    if not path.startswith(TFDS_PREFIX):
        return str(Path(path).expanduser().resolve())
    directory = Path(path.removeprefix(TFDS_PREFIX)).expanduser()
    is_directory = (directory / "dataset_info.json").exists()  # Otherwise it is a dataset's name.
    return f"{TFDS_PREFIX}{directory.resolve()}" if is_directory else path
