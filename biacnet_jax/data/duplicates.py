"""Finds duplicate images, also flipped, rotated by quarter turns, resized or re-encoded.

Medical images of one modality have similar low frequencies, so two images are duplicates only if
their contrast-normalized high frequencies correlate. Locality-sensitive hashing gives each image a
fixed number of candidates, so the time is linear in the image count for any content.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int, Int8, UInt8, UInt64
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

# Part of a cache key: increase it whenever the result of `compute_duplicate_ids` changes.
DETECTOR_VERSION = 2
_THUMBNAIL_SIZE, _REGION_GRID_SIZE = 32, 4
# Run directories store these fields by position, so their order is fixed.
FINGERPRINT_DTYPE = np.dtype(
    [
        ("thumbnail", np.uint8, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)),
        ("region_colors", np.uint8, (_REGION_GRID_SIZE, _REGION_GRID_SIZE, 3)),
    ]
)

# A pair that meets all limits of one row is a duplicate. The columns are maxima of:
# 1 - correlation of detail; a region's color difference; a pixel's gray residual.
_MATCH_LIMITS = np.array([(0.1, np.inf, 48), (0.2, 8, np.inf), (0.3, 8, 36)])
# The support is the effective number of pixels with detail. Unrelated small objects on a flat
# background correlate highly, so below _FULL_SUPPORT a pair must also meet one of two limits that
# shrink with the support: on 1 - correlation, or on the residual as a fraction of the gray range.
_FULL_SUPPORT, _MAX_SPARSE_DISSIMILARITY, _MAX_SPARSE_RESIDUAL = 300, 0.1, 0.2
_MIN_SUPPORT = 10  # Below it, only checksums are compared.
# In gray levels of the thumbnail: enough for sensor noise and uneven illumination.
_MAX_BLANK_RANGE, _MAX_BLANK_SECOND_DIFFERENCE = 48, 6

# Hashes are signs of random projections: _WORD_COUNT words of 64 bits for each orientation.
# At a correlation of 0.7, 260 ± 14 of those 1,024 bits differ.
_ORIENTATION_COUNT, _WORD_COUNT, _MAX_HAMMING_DISTANCE = 8, 2, 290
_SORT_COUNT, _NEIGHBOR_COUNT = 96, 4
_CHUNK_SIZE = 1024

Indices = Int[np.ndarray, " M"]


def compute_fingerprint(image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """Returns a `FINGERPRINT_DTYPE` record: a gray thumbnail, and the color of each region."""
    thumbnail = image.resize(
        (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BILINEAR, reducing_gap=3
    )
    region_colors = thumbnail.reduce(_THUMBNAIL_SIZE // _REGION_GRID_SIZE)
    return np.asarray(thumbnail.convert("L")), np.asarray(region_colors)


def is_blank(fingerprints: np.ndarray) -> Bool[np.ndarray, " N"]:
    """Returns whether each thumbnail is constant, apart from noise and a slight gradient."""
    thumbnails = fingerprints["thumbnail"]
    blank = np.ptp(thumbnails, axis=(1, 2)) <= _MAX_BLANK_RANGE
    for axis in (1, 2):
        differences = np.diff(thumbnails[blank].astype(np.int16), n=2, axis=axis)
        blank[blank] = np.abs(differences).max((1, 2)) <= _MAX_BLANK_SECOND_DIFFERENCE
    return blank


def compute_duplicate_ids(fingerprints: np.ndarray, checksums: np.ndarray) -> Int[np.ndarray, " N"]:
    """Returns an ID for each image. Two images have the same ID exactly if they are duplicates.

    A blank image has no duplicates, even with an equal checksum: it identifies no patient.
    """
    ids = np.arange(len(fingerprints))
    rows = np.flatnonzero(~is_blank(fingerprints))
    if len(rows):
        _, first, inverse = np.unique(checksums[rows], return_index=True, return_inverse=True)
        ids[rows] = len(ids) + _cluster_duplicates(fingerprints[rows[first]])[inverse]
    return np.unique(ids, return_inverse=True)[1]


def _cluster_duplicates(fingerprints: np.ndarray) -> Int[np.ndarray, " N"]:
    image_count = len(fingerprints)
    chunks = list(_iterate_chunks(image_count))
    detail = np.concatenate([_extract_detail(fingerprints["thumbnail"][rows]) for rows in chunks])
    support = np.concatenate([_measure_support(detail[rows]) for rows in chunks])
    rng = np.random.RandomState(0)  # Its stream is the same in every NumPy release.
    hashes = _hash_orientations(detail, rng)

    ids = np.arange(image_count)
    # After a rejected candidate an image tries only closer ones, which bounds the verifications.
    distance_limits = np.full(image_count, _MAX_HAMMING_DISTANCE)
    searchable = np.flatnonzero(support >= _MIN_SUPPORT)
    for _ in range(_SORT_COUNT):
        if len(searchable) < 2 or not np.ptp(ids[searchable]):
            break
        rows, orientations = _sort_by_random_bits(hashes, searchable, rng)
        aligned = hashes[rows[:, None], _COMPOSITIONS[orientations]]
        distances, offsets = _find_nearest_successors(aligned, ids[rows])
        positions = np.flatnonzero(distances < distance_limits[rows])
        if not len(positions):
            continue
        pairs = np.stack([positions, positions + offsets[positions]])
        matches = np.concatenate(
            [
                _verify_pairs(fingerprints, detail, support, rows[chunk], orientations[chunk])
                for chunk in (pairs[:, x] for x in _iterate_chunks(len(positions)))
            ]
        )
        rejected = positions[~matches]
        distance_limits[rows[rejected]] = distances[rejected]
        if matches.any():
            edges = coo_array(
                (matches[matches], tuple(ids[rows[pairs[:, matches]]])), (image_count,) * 2
            )
            ids = connected_components(edges, directed=False)[1][ids]
    return ids


def _iterate_chunks(image_count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK_SIZE) for start in range(0, image_count, _CHUNK_SIZE))


def _orient_images(images: np.ndarray, orientations: Indices) -> np.ndarray:
    """Applies orientations, whose three bits flip the rows, flip the columns, and transpose."""
    oriented = np.empty_like(images)
    for orientation in np.unique(orientations):
        selected = orientations == orientation
        flipped = np.flip(images[selected], tuple(x for x in (1, 2) if orientation & x))
        oriented[selected] = flipped.swapaxes(1, 2) if orientation & 4 else flipped
    return oriented


def _build_permutations(image_size: int) -> Int[np.ndarray, "8 D"]:
    """Returns, for each orientation, the flat source index of each pixel."""
    indices = np.tile(
        np.arange(image_size**2).reshape(image_size, image_size), (_ORIENTATION_COUNT, 1, 1)
    )
    return _orient_images(indices, np.arange(_ORIENTATION_COUNT)).reshape(-1, image_size**2)


def _build_compositions() -> Int[np.ndarray, "8 8"]:
    """Returns a table whose entry (a, b) is the orientation that equals a followed by b."""
    permutations = _build_permutations(2)
    return (permutations[:, permutations][:, :, None] == permutations).all(-1).argmax(-1)


_COMPOSITIONS = _build_compositions()


def _extract_detail(thumbnails: UInt8[np.ndarray, "N S S"]) -> Int8[np.ndarray, "N S S"]:
    """Applies a high-pass filter and local contrast normalization."""
    values = thumbnails.astype(np.float32)
    high_pass = values - gaussian_filter(values, 1, axes=(1, 2))
    # The offset of 0.5 keeps rounding noise in a flat region from counting as detail.
    high_pass /= np.sqrt(gaussian_filter(high_pass**2, 2, axes=(1, 2))) + 0.5
    return np.rint(24 * high_pass).clip(-127, 127).astype(np.int8)


def _flatten_images(images: np.ndarray) -> Float[np.ndarray, "N D"]:
    return images.reshape(len(images), -1).astype(np.float32)


def _measure_support(detail: Int8[np.ndarray, "N S S"]) -> Float[np.ndarray, " N"]:
    """Returns the participation ratio, which is k if the energy is uniform over k pixels."""
    energy = _flatten_images(detail) ** 2
    return energy.sum(1) ** 2 / np.maximum(np.vecdot(energy, energy), 1)


def _hash_orientations(
    detail: Int8[np.ndarray, "N S S"], rng: np.random.RandomState
) -> UInt64[np.ndarray, "N 8 W"]:
    """Hashes each orientation. Orienting an image permutes its hashes by `_COMPOSITIONS`."""
    # Sums of small integers are exact in float32, so every BLAS gives the same signs.
    planes = np.rint(16 * rng.standard_normal((_THUMBNAIL_SIZE**2, 64 * _WORD_COUNT))).astype(
        np.float32
    )
    planes = np.hstack(
        [planes[np.argsort(indices)] for indices in _build_permutations(_THUMBNAIL_SIZE)]
    )
    packed = [
        np.packbits(_flatten_images(detail[rows]) @ planes > 0, axis=1)
        for rows in _iterate_chunks(len(detail))
    ]
    return np.concatenate(packed).view("<u8").reshape(-1, _ORIENTATION_COUNT, _WORD_COUNT)


def _sort_by_random_bits(
    hashes: UInt64[np.ndarray, "N 8 W"], rows: Indices, rng: np.random.RandomState
) -> tuple[Indices, Indices]:
    """Returns `rows` sorted so that similar images are close, and their canonical orientations.

    The sort key is the minimum over all orientations, so it is the same for a flipped image.
    """
    words = hashes[rows, :, rng.randint(_WORD_COUNT)]
    mask, inversion = rng.randint(0, 2**64, 2, np.uint64)
    shift = int(rng.randint(1, 64))
    keys = ((words << shift | words >> (64 - shift)) ^ inversion) & mask
    orientations = keys.argmin(1)
    order = np.argsort(keys[np.arange(len(rows)), orientations], kind="stable")
    return rows[order], orientations[order]


def _find_nearest_successors(
    hashes: UInt64[np.ndarray, "M 8 W"], ids: Indices
) -> tuple[Indices, Indices]:
    """Returns the Hamming distance and offset of the nearest following row with another ID.

    Only the next `_NEIGHBOR_COUNT` rows are searched.
    """
    words = hashes.reshape(len(ids), -1)
    distances = np.full((_NEIGHBOR_COUNT, len(ids)), _MAX_HAMMING_DISTANCE, np.uint16)
    for offset, output in enumerate(distances, 1):
        bit_counts = np.bitwise_count(words[offset:] ^ words[:-offset])
        pair_distances = np.einsum("ij->i", bit_counts, dtype=np.uint16)
        np.copyto(output[:-offset], pair_distances, where=ids[offset:] != ids[:-offset])
    return distances.min(0), distances.argmin(0) + 1


def _verify_pairs(
    fingerprints: np.ndarray,
    detail: Int8[np.ndarray, "N S S"],
    support: Float[np.ndarray, " N"],
    rows: Int[np.ndarray, "2 M"],
    orientations: Int[np.ndarray, "2 M"],
) -> Bool[np.ndarray, " M"]:
    """Returns whether each candidate pair in `rows` meets `_MATCH_LIMITS`."""

    def gather_pairs(images: np.ndarray) -> Float[np.ndarray, "2 M D"]:
        oriented = _orient_images(images[rows.ravel()], orientations.ravel())
        return _flatten_images(oriented).reshape(*rows.shape, -1)

    details = gather_pairs(detail)
    correlation = np.vecdot(*details) / np.sqrt(np.vecdot(details, details).prod(0))
    color_difference = np.ptp(gather_pairs(fingerprints["region_colors"]), axis=0).max(1)
    # The residual is what remains after brightness and contrast are matched.
    grays = gather_pairs(fingerprints["thumbnail"])
    grays -= grays.mean(2, keepdims=True)
    norms = np.sqrt(np.vecdot(grays, grays))[..., None]
    grays *= np.sqrt(norms[::-1] / norms)
    residual = np.abs(grays[0] - grays[1]).max(1)
    measures = np.stack([1 - correlation, color_difference, residual], axis=1)
    density = support[rows].min(0) / _FULL_SUPPORT
    is_conclusive = (
        (density >= 1)
        | (1 - correlation <= _MAX_SPARSE_DISSIMILARITY * density**2)
        | (residual <= _MAX_SPARSE_RESIDUAL * density * np.ptp(grays[0], axis=1))
    )
    return is_conclusive & (measures[:, None] <= _MATCH_LIMITS).all(2).any(1)
