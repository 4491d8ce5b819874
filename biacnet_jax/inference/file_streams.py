"""The input and the output file of the commands that stream images: `predict` and `embed`."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from biacnet_jax.data.decoding.images import (
    UnreadableImageError,
    raise_if_unreadable,
    read_images_in_parallel,
)
from biacnet_jax.data.listing import FileEntry
from biacnet_jax.errors import UserError
from biacnet_jax.inference.predictor import Pixels, Predictor
from biacnet_jax.output_directories import OutputKind, stage_outputs


class ImageStream:
    """Decodes files lazily, and skips the unreadable ones.

    Attributes:
        failures: The error of each file that was skipped so far.
    """

    def __init__(self, predictor: Predictor, files: Sequence[FileEntry], label: str) -> None:
        self._predictor, self._files, self._progress_label = predictor, files, label
        self._pending_paths: deque[str] = deque()
        self.failures: list[UnreadableImageError] = []

    def __iter__(self) -> Iterator[Pixels]:
        """Raises `UserError` at the end if no file was readable, so that no output is written."""
        for file, pixels in read_images_in_parallel(
            self._predictor.read_pixels, self._files, self.failures, self._progress_label
        ):
            self._pending_paths.append(file.path)
            yield pixels
        if len(self.failures) == len(self._files):
            raise_if_unreadable(self.failures)

    def pop_paths(self, image_count: int) -> list[str]:
        """Returns the paths of the next `image_count` images that the iterator has yielded."""
        return [self._pending_paths.popleft() for _ in range(image_count)]


def check_output_suffix(path: Path, suffix: str) -> None:
    if path.suffix.lower() != suffix or path.is_dir():
        raise UserError(f"--out {path} must be a {suffix} file.")


@contextmanager
def stage_file(path: Path, kind: OutputKind) -> Iterator[Path]:
    """Yields a temporary path, whose file is moved to `path` if the block succeeds."""
    with stage_outputs(path.parent, kind) as staging_directory:
        yield staging_directory / path.name
