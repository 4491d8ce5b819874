"""Splits directory, file and column names into words, and lists the keywords of paths."""

import re
import unicodedata

PATIENT = frozenset({"patient", "person", "subject", "subj", "sub", "participant", "pat", "pid"})
VISIT = frozenset({"study", "exam", "series", "visit", "session"})
GROUP = (PATIENT | VISIT) | {
    *("p", "pt", "id", "case", "donor", "animal", "mouse", "lesion", "specimen", "biopsy"),
    *("slide", "wsi", "video", "vid", "clip", "seq", "sequence", "volume", "vol"),
}
"""A number after one of these words identifies a group of images."""

SIDE = frozenset({"left", "right", "l", "r", "od", "os"})
COUNTER = frozenset(
    {"frame", "slice", "tile", "patch", "crop", "x", "y", "z", "row", "col", "view", "rot", "zoom"}
)
"""A number after one of these words enumerates the images of one subject."""
AUGMENTATION = frozenset(
    {
        *("original", "orig", "raw", "augmented", "aug", "flip", "flipped", "hflip", "vflip"),
        *("mirror", "mirrored", "rot", "rotate", "rotated", "zoom", "shift", "blur", "noise"),
    }
)
VIEW = (SIDE | COUNTER | AUGMENTATION) | {
    *("frontal", "lateral", "ap", "pa", "cc", "mlo", "axial", "coronal", "sagittal"),
    *("t", "flair", "dwi", "adc", "pre", "post"),
}
"""Images whose paths differ only in these words show the same subject."""

CONTAINER = frozenset(
    {
        *("image", "images", "img", "imgs", "photos", "frames", "slices", "tiles", "patches"),
        *("data", "files", "dicom", "dcm", "png", "jpg", "jpeg"),
        *("part", "batch", "shard", "chunk", "fold", "site", "center", "centre", "hospital"),
    }
)
"""A directory with one of these names is neither a class nor a group."""

CLASS = frozenset({"class", "label", "grade", "stage", "type", "level", "score", "birads", "kl"})

MASK = frozenset(
    {
        *("mask", "masks", "seg", "segs", "segmentation", "segmentations", "superpixels"),
        *("gt", "groundtruth", "anno", "annotation", "annotations", "label", "labels"),
    }
)

_LETTERS = r"[^\W\d_]+"
# In a path, a capital after a single lowercase letter belongs to a code, such as `pT1`.
_PATH_WORD_BOUNDARY = re.compile(r"(?<=[a-z]{2})(?=[A-Z])")
# Column names also have acronyms (`MRNNumber`) and possessives (`Patient's Name`).
_COLUMN_WORD_BOUNDARY = re.compile(
    r"['’]s(?:\b|(?=[A-Z]))|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})"
)


def split_path_words(name: str) -> list[str]:
    """Returns the lowercase words of a path component: `LungMasks_2` gives `lung` and `masks`."""
    text = _separate_words(name, _PATH_WORD_BOUNDARY)
    return re.findall(_LETTERS, re.sub(r"ground[\W_]truth", "groundtruth", text))


def split_column_words(name: str) -> list[str]:
    """Returns the lowercase words and numbers of a column name, in snake case or camel case."""
    text = _separate_words(unicodedata.normalize("NFC", name), _COLUMN_WORD_BOUNDARY)
    return re.findall(rf"{_LETTERS}|\d+", text)


def _separate_words(name: str, boundary: re.Pattern[str]) -> str:
    return boundary.sub(" ", name).casefold()


def has_keyword(name: str, keywords: frozenset[str]) -> bool:
    """Returns whether any word of `name` is in `keywords`."""
    return not keywords.isdisjoint(split_path_words(name))


def has_only_keywords(name: str, keywords: frozenset[str]) -> bool:
    """Returns whether `name` consists of keywords, apart from single letters as in `site_A`."""
    words = split_path_words(name)
    return has_keyword(name, keywords) and all(x in keywords or len(x) == 1 for x in words)
