"""MedMNIST's `.npz` files, with their predefined splits."""

import io
import shutil
import zipfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from biacnet_jax.data.examples import SPLITS, Example
from biacnet_jax.data.listing import FileEntry, open_archive
from biacnet_jax.errors import UserError
from biacnet_jax.utils.files import compute_cache_key, get_cache_directory, write_atomically
from biacnet_jax.utils.locking import hold_lock


def load_medmnist_examples(source: Path) -> list[Example]:
    """Returns the examples. The class names are the file's integer labels, zero-padded."""
    if not source.is_file():
        raise UserError(f"{source} does not exist. Check the path.")
    with open_archive(source) as archive:
        splits = [split for split in SPLITS if f"{split}_images.npy" in archive.namelist()]
        if not splits or any(f"{split}_labels.npy" not in archive.namelist() for split in splits):
            raise UserError(
                f"{source} is not in MedMNIST's format. It needs train_images and train_labels, "
                "and may have the same for val and test."
            )
        arrays = {
            split: [
                _memory_map_array(archive, f"{split}_{part}.npy") for part in ("images", "labels")
            ]
            for split in splits
        }
    for split, (images, labels) in arrays.items():
        _validate_arrays(f"{source}: {split}", images, labels)
    digit_count = len(str(max(labels.max(initial=0) for _, labels in arrays.values())))
    examples = []
    for split, (images, labels) in arrays.items():
        version_key = Path(str(images.filename)).stem
        for index, label in enumerate(labels.ravel().tolist()):
            file = FileEntry(
                f"{split}/{index:06}", version_key, partial(_encode_png, images, index)
            )
            examples.append(Example(file, f"{label:0{digit_count}}", file.path, split))
    return examples


def _memory_map_array(archive: zipfile.ZipFile, name: str) -> np.memmap:
    """Maps an unpacked copy in the cache, because the larger datasets do not fit in memory."""
    member = archive.getinfo(name)
    path = (
        get_cache_directory("arrays")
        / f"{compute_cache_key(name, member.file_size, member.CRC)}.npy"
    )
    try:
        with hold_lock(f"{path}.lock"):
            if not path.exists() or _compute_crc(path) != member.CRC:
                with archive.open(member) as packed, write_atomically(path) as unpacked:
                    shutil.copyfileobj(packed, unpacked)
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{name} in {archive.filename} is corrupt, or is not an array of numbers. "
            "Download or save the file again."
        ) from error


def _compute_crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc


def _validate_arrays(prefix: str, images: np.ndarray, labels: np.ndarray) -> None:
    if images.dtype != np.uint8 or not (images.ndim == 3 or images.shape[3:] in ((1,), (3,))):
        raise UserError(
            f"{prefix}_images is {images.dtype} of shape {images.shape}. It must be uint8, "
            "(N, height, width) or (N, height, width, 3)."
            + " Volumes are not supported."
            * (images.ndim > 3 and images.shape[-1] > 4)
        )
    if labels.dtype.kind not in "iu" or labels.shape not in ((len(images),), (len(images), 1)):
        raise UserError(
            f"{prefix}_labels is {labels.dtype} of shape {labels.shape}. It must contain one "
            f"integer for each of the {len(images)} images."
            + " Multi-label data is not supported."
            * (labels.size > len(images))
        )


def _encode_png(images: np.ndarray, index: int) -> bytes:
    buffer, pixels = io.BytesIO(), np.atleast_3d(images[index])
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()
