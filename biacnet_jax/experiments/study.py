"""Ablations and cross-validation. A study is a set of ordinary runs, summarized in one table."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from biacnet_jax.artifacts.file_names import LOCK_FILE
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config import Config, load_config
from biacnet_jax.errors import UserError
from biacnet_jax.experiments.ablation_configs import (
    AblationOverrides,
    load_ablation_configs,
    to_directory_name,
)
from biacnet_jax.experiments.plan import PlannedRun, inherit_earlier_settings
from biacnet_jax.experiments.results import compute_ablation_table, compute_crossval_table
from biacnet_jax.experiments.table import ResultTable
from biacnet_jax.interop.pretrained import validate_backbone
from biacnet_jax.output_directories import STUDY, is_marked, mark_directory, stage_outputs
from biacnet_jax.runtime import distributed
from biacnet_jax.training.train import train_run
from biacnet_jax.utils.console import with_default_logging
from biacnet_jax.utils.files import PathLike, check_directory_empty
from biacnet_jax.utils.locking import hold_lock

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudyResult:
    """The result of `ablation` or `crossval`.

    Attributes:
        folder: The study's directory, with its runs and its `results` files.
        table: The results. None while runs of other jobs are unfinished and, in multi-process
            training, in all but the primary process.
    """

    folder: Path
    table: ResultTable | None


@with_default_logging
def ablation(
    config: Config | PathLike,
    out: PathLike | None = None,
    rows: AblationOverrides | PathLike = "paper",
    seeds: int = 3,
    split: str = "test",
    job: tuple[int, int] = (0, 1),
    *,
    explicit_keys: Collection[str] = (),
) -> StudyResult:
    """Trains several variations of a config with several seeds each, and tabulates their metrics.

    Repeating the call resumes the study and skips the finished runs.

    Args:
        config: The base config, the path of a config file, or the name of a bundled config.
        out: The study's directory. Defaults to `runs/NAME-ablation`.
        rows: The variations: a mapping from each row's name to its config overrides, such as
            `{"Default": {}, "T2": {"model.steps": 2}}`, a YAML file of such a mapping, or the name
            of a bundled ablation. The first row is the reference for the paired differences.
        seeds: The number of seeds per row, counting up from `train.seed`.
        split: The split to tabulate, "test" or "val". With "val", no run evaluates its test split.
        job: `(index, count)`: trains every `count`-th run, so that `count` jobs can share the
            study. The index may be zero-based or one-based.
        explicit_keys: The config keys that the user set. If a run of an earlier release has another
            value for one of them, that is an error; for other keys, it keeps its release's default.

    Returns:
        The directory and the results table, which is also written to `results-{split}.*`.

    Raises:
        UserError: If an argument, the config, a row or the data is invalid; if `out` is neither
            empty nor a study, or holds runs with other configs; or if `split` has no usable images.
    """
    if seeds < 1:
        raise UserError(f"--seeds={seeds} is invalid. Pass the number of seeds per row, 1 or more.")
    if split not in ("val", "test"):
        raise UserError(f"--split={split!r} is invalid. Pass val or test.")
    base_config = load_config(config)
    output_directory = Path(out or Path("runs", f"{base_config.run_name}-ablation")).expanduser()
    row_configs = load_ablation_configs(base_config, rows)
    if split == "test" and not all(row.config.train.evaluate_test for row in row_configs.values()):
        raise UserError(
            "With train.evaluate_test=false, there are no test metrics. Pass --split val, or leave "
            "the key unset."
        )
    runs_by_row: dict[str, list[RunDirectory]] = {name: [] for name in row_configs}
    plan = []
    for seed_offset in range(seeds):  # Seed by seed, so that an interrupted study has every row.
        for name, row in row_configs.items():
            seed = row.config.train.seed + seed_offset
            run = RunDirectory(output_directory / to_directory_name(name) / f"seed-{seed}")
            overrides = {"train.seed": seed, "train.evaluate_test": split == "test"}
            run_config = row.config.override(overrides).resolve_paths()
            runs_by_row[name].append(run)
            plan.append(PlannedRun(run, run_config, row.explicit_keys.union(explicit_keys)))
    if not _train_runs(output_directory, base_config, plan, job):
        return StudyResult(output_directory, None)

    table = compute_ablation_table(runs_by_row, split)
    with _stage_results(output_directory) as staging_directory:
        table.save(staging_directory / f"results-{split}")
    return StudyResult(output_directory, table)


@with_default_logging
def crossval(
    config: Config | PathLike,
    out: PathLike | None = None,
    folds: int = 5,
    job: tuple[int, int] = (0, 1),
    *,
    explicit_keys: Collection[str] = (),
) -> StudyResult:
    """Runs stratified group k-fold cross-validation, which tests every image exactly once.

    The folds ignore any predefined splits. Repeating the call resumes the study.

    Args:
        config: A config, the path of a config file, or the name of a bundled config.
        out: The study's directory. Defaults to `runs/NAME-crossval`.
        folds: The number of folds, 2 or more.
        job: `(index, count)`: trains every `count`-th fold, as in `ablation`.
        explicit_keys: The config keys that the user set, as in `ablation`.

    Returns:
        The directory and the results table: the pooled out-of-fold metrics, then each fold's. The
        table is also written to `results.*`, and the predictions to `predictions.csv`.

    Raises:
        UserError: If an argument, the config or the data is invalid; if a class has too few groups
            for the folds; or if `out` is neither empty nor a study, or holds runs with other
            configs.
    """
    base_config = load_config(config).override({"data.folds": folds})
    output_directory = Path(out or Path("runs", f"{base_config.run_name}-crossval")).expanduser()
    if not base_config.train.evaluate_test:
        raise UserError("Cross-validation tests every image. Leave train.evaluate_test unset.")
    plan = [
        PlannedRun(
            RunDirectory(output_directory / f"fold-{fold}"),
            base_config.override({"data.fold": fold}).resolve_paths(),
            frozenset(explicit_keys),
        )
        for fold in range(1, folds + 1)
    ]
    if not _train_runs(output_directory, base_config, plan, job):
        return StudyResult(output_directory, None)

    with _stage_results(output_directory) as staging_directory:
        table = compute_crossval_table(staging_directory, [planned.run for planned in plan])
    with _stage_results(output_directory) as staging_directory:
        table.save(staging_directory / "results")
    return StudyResult(output_directory, table)


def _train_runs(
    output_directory: Path, base_config: Config, plan: Sequence[PlannedRun], job: tuple[int, int]
) -> bool:
    """Trains this job's runs. Returns whether this process should write the study's results."""
    job_index, job_count = job
    if job_count < 1 or not 0 <= job_index <= job_count:
        raise UserError(
            f"--job={job_index}/{job_count} is invalid. Pass INDEX/COUNT, with a count of 1 or "
            "more and an index from 0 to the count."
        )
    for planned in plan:
        validate_backbone(planned.config.model)
    base_config.data.check_output_outside_data(output_directory)
    if not is_marked(output_directory, STUDY):
        mark_directory(check_directory_empty(output_directory), STUDY)
    plan = inherit_earlier_settings(plan)
    for index, planned in list(enumerate(plan))[job_index % job_count :: job_count]:
        logger.info(f"\nRun {index + 1} of {len(plan)}: {planned.run.path}")
        train_run(planned.run, planned.config, planned.explicit_keys, planned.split_reference)
    if not all(planned.is_finished() for planned in plan) or not distributed.is_primary_process():
        return False
    for planned in plan:  # Another job may have been started with other settings.
        planned.run.check_config_matches(planned.config, planned.explicit_keys)
    return True


@contextmanager
def _stage_results(output_directory: Path) -> Iterator[Path]:
    """Yields a staging directory. It holds a lock, since two jobs may finish at the same time."""
    with (
        hold_lock(output_directory / LOCK_FILE),
        stage_outputs(output_directory, STUDY) as staging_directory,
    ):
        yield staging_directory
