import pytest

from biacnet_jax.data.keywords import split_column_words, split_path_words


@pytest.mark.parametrize(
    ("name", "path_words", "column_words"),
    [
        ("LungMasks_2", "lung masks", "lung masks 2"),
        ("GroundTruth", "groundtruth", "ground truth"),
        ("pT1", "pt", "p t 1"),
        ("MRNNumber", "mrnnumber", "mrn number"),
        ("Patient'sName", "patient sname", "patient name"),
    ],
)
def test_paths_and_column_names_have_different_word_boundaries(name, path_words, column_words):
    assert split_path_words(name) == path_words.split()
    assert split_column_words(name) == column_words.split()
