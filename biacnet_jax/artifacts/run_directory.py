"""The directory that a training run writes. Other packages access its files through this class."""

import math
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from biacnet_jax.artifacts import file_names, resume_settings, run_migrations, split_records
from biacnet_jax.artifacts.model_directory import find_model_directory
from biacnet_jax.artifacts.model_metadata import ModelMetadata
from biacnet_jax.artifacts.run_config import StoredSettings, build_config_json
from biacnet_jax.artifacts.split_records import SplitRecord
from biacnet_jax.config import Config, DataConfig
from biacnet_jax.config.resolved import ResolvedConfig
from biacnet_jax.data.grouping import apply_group_pattern
from biacnet_jax.errors import UserError, format_list
from biacnet_jax.output_directories import RUN, is_marked, mark_directory, overwrite_outputs
from biacnet_jax.utils.csv_files import read_csv, write_csv
from biacnet_jax.utils.files import (
    PathLike,
    is_directory_empty,
    read_json,
    read_versioned_json,
    write_json,
)
from biacnet_jax.utils.locking import hold_lock

_INITIAL_FILES = (
    file_names.CONFIG_FILE,
    file_names.SPLITS_FILE,
    file_names.CHECKSUMS_FILE,
    file_names.FINGERPRINTS_FILE,
)


@dataclass(frozen=True)
class RunDirectory:
    """A run of any format at `path`, which need not exist yet. Nothing is cached."""

    path: Path

    @classmethod
    def from_model_path(cls, model_path: PathLike) -> Self | None:
        """Returns the run that contains the model at `model_path`, if there is one."""
        model_directory = find_model_directory(model_path).resolve()
        run = cls(model_directory.parent)
        return run if run.model_directory == model_directory and run.exists() else None

    @property
    def model_directory(self) -> Path:
        return self.path / file_names.MODEL_DIRECTORY

    @property
    def checkpoint_directory(self) -> Path:
        return self.path / file_names.CHECKPOINT_DIRECTORY

    @property
    def no_checkpoint_marker(self) -> Path:
        """Distinguishes a run that was killed before its first checkpoint from a corrupt one."""
        return self.checkpoint_directory / file_names.NO_CHECKPOINT_FILE

    @property
    def tensorboard_directory(self) -> Path:
        return self.path / file_names.TENSORBOARD_DIRECTORY

    @property
    def config_path(self) -> Path:
        return self.path / file_names.CONFIG_FILE

    @property
    def history_path(self) -> Path:
        return self.path / file_names.HISTORY_FILE

    @property
    def metrics_path(self) -> Path:
        return self.path / file_names.METRICS_FILE

    @property
    def predictions_path(self) -> Path:
        return self.path / file_names.PREDICTIONS_FILE

    @property
    def validation_path(self) -> Path:
        return self.path / file_names.VALIDATION_FILE

    @property
    def leaked_images_path(self) -> Path:
        return self.path / file_names.LEAKED_IMAGES_FILE

    def exists(self) -> bool:
        return self.config_path.is_file() and (self.path / file_names.SPLITS_FILE).is_file()

    def has_checkpoint(self) -> bool:
        # Orbax renames a checkpoint to its step once it is complete.
        return any(path.name.isdigit() for path in self.checkpoint_directory.glob("*"))

    def has_progress(self) -> bool:
        """Returns whether the run has a model, metrics or a checkpoint, which a restart loses."""
        has_results = self.model_directory.exists() or self.is_finished()
        return self.exists() and (has_results or self.has_checkpoint())

    def is_finished(self) -> bool:
        return self.metrics_path.exists()

    def is_test_withheld(self) -> bool:
        """Returns whether the run is finished, and has a test split that it has not evaluated."""
        return self.is_finished() and "withheld_images" in self.read_metrics()["val"]

    def is_before_format_5(self) -> bool:
        """Returns whether the run was split without the groups that image paths define."""
        return run_migrations.is_before_format_5(self._read_stored_config_json())

    @contextmanager
    def acquire_lock(self, config: Config, explicit_keys: Collection[str] = ()) -> Iterator[None]:
        """Locks the directory, which must be absent, empty, or a run that `config` can resume."""
        is_new = not self.path.exists()
        if not (is_directory_empty(self.path) or self.exists() or is_marked(self.path, RUN)):
            raise UserError(
                f"{self.path} is not empty, and is not a run. Pass --out with another directory."
            )
        busy_message = f"Another run is writing to {self.path}. Wait for it, or pass another --out."
        with ExitStack() as stack:
            try:
                mark_directory(self.path, RUN)
                stack.enter_context(hold_lock(self.path / file_names.LOCK_FILE, busy_message))
            except OSError as error:
                raise UserError(
                    f"Could not write to {self.path}: {error.strerror}. "
                    "Pass --out with another directory."
                ) from error
            try:
                if self.has_progress():
                    self.check_config_matches(config, explicit_keys)
                yield
            finally:
                if is_new and is_directory_empty(self.path):  # The run failed before any write.
                    shutil.rmtree(self.path, ignore_errors=True)

    def write_initial_files(
        self,
        config: Config,
        metadata: ModelMetadata,
        settings: StoredSettings,
        records: Sequence[SplitRecord],
        fingerprints: np.ndarray,
    ) -> None:
        """Starts the run. `fingerprints` has one element per record."""
        with overwrite_outputs(self.path, RUN, (*_INITIAL_FILES, file_names.HISTORY_FILE)):
            self.history_path.unlink(missing_ok=True)  # Left by an attempt that stored no model.
            self.checkpoint_directory.mkdir(exist_ok=True)
            self.no_checkpoint_marker.touch()
            split_records.write_fingerprints(self.path, fingerprints)
            split_records.write_split_records(self.path, records)
            write_json(self.config_path, build_config_json(config, metadata, settings))

    def write_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        """Replaces `history.csv` with one row per epoch."""
        columns = list(history[0])
        with overwrite_outputs(self.path, RUN, [file_names.HISTORY_FILE]):
            write_csv(self.history_path, columns, ([row[x] for x in columns] for row in history))

    def update_data_paths(self, data: DataConfig) -> None:
        self.update_settings({"data.path": data.path, "data.labels": data.labels})

    def update_settings(self, changes: Mapping[str, Any]) -> None:
        """Stores new values for dotted config keys.

        The file is not migrated, since its format identifies the defaults of the run's release.
        """
        recorded, stored = self.read_config().to_flat_dict(), self._read_stored_config_json()
        if changed := {key: value for key, value in changes.items() if value != recorded[key]}:
            for key, value in changed.items():
                section, _, name = key.partition(".")
                stored[section][name] = value
            write_json(self.config_path, stored)

    def read_config(self) -> Config:
        return Config.from_dict(self._read_config_json())

    def read_stored_settings(self) -> StoredSettings:
        return StoredSettings.from_dict(self._read_config_json()["resolved"])

    def read_resolved_config(self, config: Config | None = None) -> ResolvedConfig:
        """Returns `config`, by default the run's own, with the defaults that the run resolved."""
        settings = self.read_stored_settings()
        return ResolvedConfig.from_values(
            config or self.read_config(),
            precision=settings.precision,
            augment_preset=settings.augment_preset,
            balance_power=settings.balance_power,
            drop_path_rate=settings.drop_path_rate,
            initial_image_size=settings.initial_image_size,
        )

    def read_model_metadata(self) -> ModelMetadata:
        """Returns the metadata from the start of the run, without the fitted calibration."""
        return ModelMetadata.from_dict(self._read_config_json()["resolved"])

    def read_versions(self) -> dict[str, str]:
        """Returns the versions of Python, biacnet-jax and its libraries that started the run."""
        return self._read_config_json()["versions"]

    def read_history(self) -> list[dict[str, str]]:
        return read_csv(self.history_path)

    def read_metrics(self) -> dict[str, Any]:
        return read_json(self.metrics_path)

    def read_split_records(self) -> list[SplitRecord]:
        """Returns the images. A run before format 5 also gets the groups that its paths define."""
        records = self.read_stored_split_records()
        if not self.is_before_format_5():
            return records
        paths, groups = [x.path for x in records], [x.group for x in records]
        groups = apply_group_pattern(paths, groups, self.get_group_pattern())
        return [x._replace(group=group) for x, group in zip(records, groups, strict=True)]

    def read_stored_split_records(self) -> list[SplitRecord]:
        """Returns the images, with the groups by which the run was split."""
        return split_records.read_split_records(self.path)

    def read_fingerprints(self) -> np.ndarray:
        """Returns one thumbnail per split record, to detect its duplicates in other data."""
        return split_records.read_fingerprints(self.path)

    def get_group_pattern(self) -> str:
        """Returns the regular expression that extracts a group from a path, or an empty string."""
        if not self.is_before_format_5():
            return self._read_config_json()["resolved"]["group_pattern"]
        rows = tuple((x.path, x.label, x.group) for x in self.read_stored_split_records())
        return run_migrations.infer_missing_group_pattern(rows)

    def find_parent_run(self) -> Self | None:
        """Returns the run whose model initialized this one, if it is still at the same path."""
        model = self.read_config().model
        try:
            is_path = model.pretrained and Path(model.backbone).is_absolute()
            return self.from_model_path(model.backbone) if is_path else None
        except UserError:
            return None

    def compute_training_seconds(self) -> float:
        """Returns the time of the training steps, without compilation, validation and writes."""
        batch_size = self.read_config().train.batch_size
        train_count = sum(x.split == "train" for x in self.read_split_records())
        epoch_size = math.ceil(train_count / batch_size) * batch_size
        return sum(epoch_size / float(row["images_per_second"]) for row in self.read_history())

    def find_retained_defaults(
        self, config: Config, explicit_keys: Collection[str] = ()
    ) -> resume_settings.RetainedDefaults:
        """Returns the defaults of the run's release, for the keys where `config` has newer ones."""
        stored = self._read_stored_config_json()
        return resume_settings.find_retained_defaults(stored, config, explicit_keys)

    def check_config_matches(self, config: Config, explicit_keys: Collection[str] = ()) -> None:
        """Raises `UserError` if `config` would train another model than the run's config."""
        stored = self._read_stored_config_json()
        if conflicts := resume_settings.list_config_conflicts(stored, config, explicit_keys):
            raise UserError(
                f"{self.path} contains a run with another config. Use the recorded values to "
                "resume it, or pass --out with a new directory:"
                f"{format_list(conflicts, max_items=None)}"
            )

    def _read_config_json(self) -> dict[str, Any]:
        return run_migrations.migrate_config_json(self._read_stored_config_json())

    def _read_stored_config_json(self) -> dict[str, Any]:
        return read_versioned_json(self.config_path, run_migrations.RUN_FORMAT_VERSION)
