"""Plans the runs of a study, which must be comparable even if two releases train them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from biacnet_jax.artifacts.resume_settings import (
    RetainedDefault,
    apply_retained_defaults,
    format_retained_defaults,
)
from biacnet_jax.artifacts.run_directory import RunDirectory
from biacnet_jax.config import Config

logger = logging.getLogger(__name__)

# Runs that agree in these `data` keys have the same images and groups.
_SOURCE_KEYS = (
    *("dataset", "path", "labels", "url", "folder_suffix", "class_level", "mask_directories"),
    *("file_column", "label_column", "group_column", "split_column", "group_pattern"),
    "skip_unreadable",
)


@dataclass(frozen=True)
class PlannedRun:
    """One run of a study.

    Attributes:
        run: The run's directory, which may not exist yet.
        config: The run's config, with absolute paths.
        explicit_keys: The config keys that the command line or the ablation row sets.
        split_reference: A run of an earlier release, whose groups determine this run's split.
    """

    run: RunDirectory
    config: Config
    explicit_keys: frozenset[str]
    split_reference: RunDirectory | None = None

    def is_finished(self) -> bool:
        is_test_pending = self.config.train.evaluate_test and self.run.is_test_withheld()
        return self.run.is_finished() and not is_test_pending


def inherit_earlier_settings(plan: Sequence[PlannedRun]) -> list[PlannedRun]:
    """Gives the other runs the defaults and the groups of those that an earlier release started."""
    earlier_runs = [x for x in plan if x.run.has_progress() and x.run.is_before_format_5()]
    retained: dict[str, RetainedDefault] = {}
    for planned in earlier_runs:
        retained |= planned.run.find_retained_defaults(planned.config, planned.explicit_keys)
    if retained:
        logger.warning(
            f"An earlier release started this study. It keeps {format_retained_defaults(retained)}."
        )

    def inherit_settings(planned: PlannedRun) -> PlannedRun:
        defaults = {key: x for key, x in retained.items() if key not in planned.explicit_keys}
        references = (x.run for x in earlier_runs if _get_source(x) == _get_source(planned))
        config = apply_retained_defaults(planned.config, defaults)
        return replace(planned, config=config, split_reference=next(references, None))

    return [planned if planned in earlier_runs else inherit_settings(planned) for planned in plan]


def _get_source(planned: PlannedRun) -> list[object]:
    return [getattr(planned.config.data, key) for key in _SOURCE_KEYS]
