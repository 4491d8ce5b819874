"""Classifies a column by the words of its name."""

import re

from biacnet_jax.data.keywords import split_column_words

_LABEL_WORD = re.compile(
    "(label|categor|diagnos|patholog|histolog|finding|disease|malignan|severity).*|(sub)?class(es)?"
    "|target|dx|grade|grading|level|stage|score|outcome|result|truth|gt|subtype|icd|snomed|birads"
)
_ATTRIBUTE_WORD = re.compile(
    # Demographics
    "sex|gender|male|female|age|race|ethnicity|birth|dob|bmi|country"
    # Acquisition
    "|site|hospital|center|centre|clinic|institution|source|scanner|device|camera|manufacturer"
    "|vendor|modality|view|projection|position|laterality|side|left|right|eye|location"
    "|locali[sz]ation|phase|reader|rater|annotator|date|time|timestamp|year|month|day"
    # Measurements
    "|years|months|weeks|days|width|height|weight|size|length|area|diameter|thickness|depth|spacing"
    "|rows|columns|count|rate|dose|pressure|duration|mm|cm|kg|ml|[xyz](min|max)"
    # Bookkeeping
    "|slice|frame|fold|unnamed|notes?|comments?|description|url|license"
)


def has_label_word(column_name: str) -> bool:
    return any(map(_LABEL_WORD.fullmatch, split_column_words(column_name)))


def is_attribute(column_name: str) -> bool:
    """Returns whether `column_name` denotes demographics, acquisition details or a measurement.

    Such a column is neither the label nor a group, unless the config selects it.
    """
    return any(
        map(_ATTRIBUTE_WORD.fullmatch, split_column_words(column_name))
    ) and not has_label_word(column_name)
