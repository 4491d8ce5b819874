"""The `check` command, which audits a dataset without loading a model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from biacnet_jax.config import Config, load_config
from biacnet_jax.config.resolved import resolve_augment_config
from biacnet_jax.data.audit.findings import collect_findings, format_findings
from biacnet_jax.data.dataset_index import DatasetIndex
from biacnet_jax.data.image_metadata import is_radiograph_data
from biacnet_jax.data.summary import format_dataset_summary
from biacnet_jax.errors import UserError
from biacnet_jax.output_directories import CHECK, is_marked, stage_outputs
from biacnet_jax.utils.console import with_default_logging
from biacnet_jax.utils.csv_files import SPLITS_HEADER, write_csv
from biacnet_jax.utils.files import PathLike, check_directory_empty, write_json


@dataclass(frozen=True)
class CheckResult:
    """The result of `check`.

    Attributes:
        folder: The output directory.
        findings: The content of `check.json`: class counts, groups, image sizes and formats,
            unreadable and blank files, duplicates, label conflicts, leakage and shortcuts.
        text: The summary that `biacnet check` prints.
        obstacles: The error messages with which `train` would stop. Empty if there are none.
    """

    folder: Path
    findings: dict[str, Any]
    text: str

    @property
    def obstacles(self) -> list[str]:
        """The error messages with which `train` would stop."""
        return self.findings["obstacles"]


@with_default_logging
def check(config: Config | PathLike, out: PathLike | None = None) -> CheckResult:
    """Audits a dataset: reads, groups and splits it as `train` would, without loading a model.

    Writes `check.json`, `splits.csv`, `duplicates.csv` and `contact_sheets/`. Unreadable files and
    classes that are too small to split raise no error: they are in the result's `obstacles`.

    Args:
        config: A `Config`, the path of a config file, or the name of a bundled config.
        out: The output directory, by default `runs/NAME-check`. It must be new, empty, or the
            output of an earlier `check`, which is then replaced.

    Returns:
        The findings, and their summary as text.

    Raises:
        UserError: If the config is invalid, the dataset cannot be listed or has no readable image,
            or `out` is inside the dataset or has other content.
    """
    config = load_config(config)
    config = replace(config, data=config.data.resolve_paths())
    output_directory = Path(out or Path("runs", f"{config.run_name}-check")).expanduser()
    config.data.check_output_outside_data(output_directory)
    if not is_marked(output_directory, CHECK):
        check_directory_empty(output_directory)

    dataset, obstacles = DatasetIndex.from_config(config.data, image_size=0), []
    try:
        dataset.check_readable()
    except UserError as error:
        obstacles.append(str(error))
    try:
        dataset = dataset.split_and_scale()
    except UserError as error:
        obstacles.append(str(error))
    augment = resolve_augment_config(config.augment, is_radiograph_data(dataset.cache.metadata))
    findings = collect_findings(dataset, augment.preset, obstacles)

    from biacnet_jax.data.audit.contact_sheets import save_contact_sheets  # Only it imports JAX.

    with stage_outputs(output_directory, CHECK, config.data.label_paths) as staging_directory:
        _write_findings(staging_directory, dataset, findings)
        sheet_directory = staging_directory / "contact_sheets"
        save_contact_sheets(sheet_directory, dataset, config.model.image_size, augment)
    text = "\n".join([*format_dataset_summary(dataset), *format_findings(findings)])
    return CheckResult(output_directory, findings, text)


def _write_findings(directory: Path, dataset: DatasetIndex, findings: dict[str, Any]) -> None:
    split_rows = [(x.path, x.label, x.group, x.split) for x in dataset.examples]
    duplicate_rows = (
        (set_number, *split_rows[index])
        for set_number, indices in enumerate(dataset.duplicate_sets, 1)
        for index in indices
    )
    write_csv(directory / "splits.csv", SPLITS_HEADER, split_rows)
    write_csv(directory / "duplicates.csv", ["picture", *SPLITS_HEADER], duplicate_rows)
    write_json(directory / "check.json", findings)
