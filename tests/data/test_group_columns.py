import unicodedata

import pytest

from biacnet_jax.data.sources.tables.group_columns import rank_group_columns
from tests.data.label_table_helpers import get_group_indices, load_columns

PAIR_INDICES = [index // 2 * 2 for index in range(40)]


@pytest.mark.parametrize(
    "column_name",
    [
        *("anon_patient_id", "patient_hash", "PTID", "pt_id", "patientid", "PatientID", "USUBJID"),
        *("Patient's Name", "id_patient", "patient_id_anon", "hospital_patient_id", "Pat.-Nr."),
        *("patient_id.1", "Medical Record Number", "donor", "subject_key", "case_submitter_id"),
        *("SeriesInstanceUID", "seriesuid", "StudyInstanceUID", "AccessionNumber", "exam_id"),
        *("slide", "wsi_name", "video", "source_video", "video_file", "lesion_id", "group_id"),
    ],
)
def test_group_column_is_detected_by_name(column_name):
    assert rank_group_columns(["image", column_name]) == [1]


@pytest.mark.parametrize(
    "column_name",
    [
        *("patient_age", "Patient Gender", "PatientBirthDate", "patient_sex_code", "age_patient"),
        *("study_date", "StudyDescription", "SeriesNumber", "images_per_patient", "inpatient"),
        *("age_group", "risk_group", "lesion", "lesion_size", "slide_label", "pT", "p_patient"),
        *("video_frame", "case_type", "image_id"),
    ],
)
def test_other_column_is_not_a_group(column_name):
    assert rank_group_columns(["image", column_name]) == []


def test_patient_takes_precedence_over_study_and_series(tmp_path):
    columns = {"SeriesInstanceUID": "abcd", "study_id": "1212", "patient_hash": "ppqq"}
    assert get_group_indices(load_columns(tmp_path, columns | {"label": "abab"})) == [0, 0, 2, 2]


@pytest.mark.parametrize(
    "coarser_columns",
    [
        {"case_id": "uvwxyzst"},
        {"patient": ["N/A"] * 8},
        {"patient_id": "0" * 8},
        {"patient_key": "uvwxyzst", "patient_id": "11223344"},
        {"patient_name": "J" * 8},
    ],
)
def test_uninformative_column_does_not_override_finer_column(tmp_path, coarser_columns):
    examples = load_columns(tmp_path, coarser_columns | {"video": "aabbccdd", "label": "ab" * 4})
    assert get_group_indices(examples) == PAIR_INDICES[:8]


def test_boolean_column_is_not_a_group(tmp_path):
    examples = load_columns(tmp_path, {"new_patient": ["yes", "no"] * 2, "label": "abab"})
    assert get_group_indices(examples) == [0, 1, 2, 3]


@pytest.mark.parametrize("placeholder", ["N/A", "unknown", "-", "NaN", "#N/A", "?", "-1"])
def test_placeholder_does_not_form_a_group(tmp_path, capfd, placeholder):
    patients = ["0", "0", placeholder, placeholder, placeholder, "p2"]
    columns = {"patient_id": patients, "lesion_id": "abcdee", "label": "ababab"}
    assert get_group_indices(load_columns(tmp_path, columns)) == [0, 0, 2, 3, 4, 4]
    assert "3 rows have no patient_id" in capfd.readouterr().err


def test_nfc_and_nfd_are_one_group_and_one_class(tmp_path):
    names = [unicodedata.normalize(form, "mélanome") for form in ("NFC", "NFD")]
    examples = load_columns(tmp_path, {"patient": names, "label": names})
    assert get_group_indices(examples) == [0, 0]
    assert {example.label for example in examples} == {names[0]}


@pytest.mark.parametrize(
    ("column_name", "template"),
    [("Fall", "K{}"), ("Fall", "{:04}"), ("Fall", "9000{:03}"), ("Fall", "{}"), ("visit_id", "{}")],
)
def test_repeated_identifier_with_unknown_name_is_a_group(tmp_path, capfd, column_name, template):
    labels = ["ab"[index % 4 // 2] for index in PAIR_INDICES]
    columns = {"label": labels, column_name: map(template.format, PAIR_INDICES), "sex": "fm" * 20}
    assert get_group_indices(load_columns(tmp_path, columns)) == PAIR_INDICES
    assert f"groups from {column_name}" in capfd.readouterr().err


def test_inferred_column_merges_finer_groups(tmp_path):
    columns = {"label": "ab" * 20, "lesion_id": range(40), "Fall": [f"K{x}" for x in PAIR_INDICES]}
    assert get_group_indices(load_columns(tmp_path, columns)) == PAIR_INDICES
    assert len({x.group for x in load_columns(tmp_path, columns, group_column="")}) == 40


def test_uncertain_column_logs_warning(tmp_path, capfd):
    names = [f"Smith{chr(97 + index // 2)}" for index in range(40)]
    load_columns(tmp_path, {"label": "ab" * 20, "Nachname": names})
    assert "set data.group_column: Nachname\n" in capfd.readouterr().err


def test_measurements_yield_no_groups_and_no_warning(tmp_path, capfd):
    columns = {
        "label": "ab" * 20,
        "age": [30 + x // 2 for x in PAIR_INDICES],
        "psa": [x / 7 for x in PAIR_INDICES],
        "glucose": [80 + 3 * x for x in PAIR_INDICES],
        "acquired": [f"2020-01-{1 + x // 2:02}" for x in PAIR_INDICES],
        "scanner_id": [f"S{x}" for x in PAIR_INDICES],
    }
    assert len({example.group for example in load_columns(tmp_path, columns)}) == 40
    assert "data.group_column" not in capfd.readouterr().err
