import numpy as np
import pytest

from biacnet_jax import UserError
from biacnet_jax.artifacts.split_records import (
    SplitRecord,
    read_fingerprints,
    read_split_records,
    write_fingerprints,
    write_split_records,
)
from biacnet_jax.data.duplicates import FINGERPRINT_DTYPE

RECORDS = [SplitRecord("=a.png", "benign", "patient 1", "train", "00")]


def test_split_records_round_trip(tmp_path):
    write_split_records(tmp_path, RECORDS)
    assert read_split_records(tmp_path) == RECORDS


@pytest.mark.parametrize(
    "text",
    [
        "path,label,group\n'=a.png,benign,patient 1\n",
        "path,label,group,split,note\n'=a.png,benign,patient 1,train,blurred\n",
        "path,label,group,split\nb.png,benign,patient 1,train\n",
    ],
)
def test_modified_splits_csv_raises(tmp_path, text):
    write_split_records(tmp_path, RECORDS)
    (tmp_path / "splits.csv").write_text(text)
    with pytest.raises(UserError, match=r"splits\.csv .* was modified"):
        read_split_records(tmp_path)


def test_fingerprints_round_trip_under_the_stored_field_names(tmp_path):
    content = np.random.default_rng(0).bytes(2 * FINGERPRINT_DTYPE.itemsize)
    write_fingerprints(tmp_path, np.frombuffer(content, FINGERPRINT_DTYPE))
    assert np.load(tmp_path / "fingerprints.npy").dtype.names == ("grey", "colours")
    actual = read_fingerprints(tmp_path)
    assert actual.dtype == FINGERPRINT_DTYPE and actual.tobytes() == content


def test_fingerprints_of_another_dtype_raise(tmp_path):
    np.save(tmp_path / "fingerprints.npy", np.zeros(2))
    with pytest.raises(UserError, match=r"fingerprints\.npy is missing or corrupt"):
        read_fingerprints(tmp_path)
