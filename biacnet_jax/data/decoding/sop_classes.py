"""Distinguishes DICOM images from other DICOM objects by the SOP class in the file's header."""

import re
from functools import cache

HEADER_SIZE = 2048

# MediaStorageSOPClassUID or SOPClassUID, in explicit or implicit VR. Unlike a parser, a search
# works on a truncated dataset.
_SOP_CLASS = re.compile(rb"(?:\x02\0\x02\0|\x08\0\x16\0)(?:UI..|..\0\0)([\d.]+)", re.DOTALL)
_IMAGE_CLASS_NAME = re.compile(r"Image Storage|Map Storage|Volume Storage")
_STORAGE_UID_PREFIX = "1.2.840.10008.5.1.4.1.1"
# Classes that pydicom's dictionary lacks.
_OTHER_NON_IMAGE_CLASSES = {
    f"{_STORAGE_UID_PREFIX}.66.7": "Label Map Segmentation",
    f"{_STORAGE_UID_PREFIX}.66.8": "Height Map Segmentation",
    "1.3.12.2.1107.5.9.1": "Siemens CSA Non-Image",
}


def get_non_image_class(header: bytes) -> str:
    """Returns the name of a non-image SOP class, or "" for an image or an unknown class."""
    return max(map(_get_non_image_name, _SOP_CLASS.findall(header)), default="")


@cache
def _get_non_image_name(value: bytes) -> str:
    from pydicom.config import IGNORE  # Slow to import.
    from pydicom.uid import UID

    uid = UID(value.decode(), IGNORE)
    if uid in _OTHER_NON_IMAGE_CLASSES:
        return _OTHER_NON_IMAGE_CLASSES[uid]
    if "Storage" not in uid.name or _IMAGE_CLASS_NAME.search(uid.name):
        return ""
    return uid.name.replace(" Storage", "")
