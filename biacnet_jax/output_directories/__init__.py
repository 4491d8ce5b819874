"""The directories that commands write: how to recognize them, and how to update them safely."""

from biacnet_jax.output_directories.kinds import (
    CHECK,
    DIRECTORY_KINDS,
    EXPLAIN,
    RESULTS,
    RUN,
    STUDY,
    OutputKind,
    get_embeddings_kind,
    get_table_kind,
)
from biacnet_jax.output_directories.markers import is_marked, mark_directory
from biacnet_jax.output_directories.staging import (
    check_replaceable,
    overwrite_outputs,
    stage_outputs,
)

__all__ = [
    "CHECK",
    "DIRECTORY_KINDS",
    "EXPLAIN",
    "RESULTS",
    "RUN",
    "STUDY",
    "OutputKind",
    "check_replaceable",
    "get_embeddings_kind",
    "get_table_kind",
    "is_marked",
    "mark_directory",
    "overwrite_outputs",
    "stage_outputs",
]
