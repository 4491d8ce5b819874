"""Values that stand for a missing or anonymized identifier, and so must not form a group."""

import re

_COMMON_WORDS = (
    "anon|anonymous|anonymi[sz]ed|removed|redacted|unk|unknown|missing|undefined|unspecified"
    "|nan|null|none|nil"
)
# Tables add spreadsheet errors and sentinel numbers. `0` may be a real identifier in a table.
_TABLE_PLACEHOLDER = re.compile(
    rf"[\W_]*|x{{3,}}|-1|-9{{2,}}|[#<(\[]?({_COMMON_WORDS}|n[./]?a\.?|tbd"
    r"|not[ _](available|applicable|known|recorded)|(ref|value|div/0)!|name\?)[>)\]]?"
)
# DICOM tags add the defaults of de-identification tools and scanners.
_DICOM_PLACEHOLDER = re.compile(
    rf"0*|xx+|9{{6,}}|(patient|subject|id)*({_COMMON_WORDS}|anonym|deidentified|deid|deleted"
    "|hidden|masked|na|no|not(available|applicable|specified|provided|set)|empty|blank|default"
    "|dummy|placeholder|test)?(patient|subject|id)*"
)


def is_table_placeholder(key: str) -> bool:
    """Returns whether a table cell, as `normalize_name` returns it, identifies nothing."""
    return bool(_TABLE_PLACEHOLDER.fullmatch(key))


def is_dicom_placeholder(identifier: str) -> bool:
    """Returns whether a DICOM tag identifies nothing, ignoring case, spaces and punctuation."""
    return bool(_DICOM_PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", identifier.lower())))
