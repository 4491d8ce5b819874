from hypothesis import given
from hypothesis import strategies as st

from biacnet_jax.utils.csv_files import read_csv, write_csv


def test_a_formula_is_written_as_text_and_a_negative_number_as_a_number(tmp_path):
    write_csv(tmp_path / "t.csv", ["a", "b", "c"], [["=1+1", "@x", -1.5]])
    assert (tmp_path / "t.csv").read_text() == "a,b,c\n'=1+1,'@x,-1.5\n"


@given(st.text("'=-+,\"\n\r é病a"))
def test_any_text_survives_a_csv_round_trip(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    write_csv(path, ["a", "b"], [[text, "x"]])
    assert read_csv(path) == [{"a": text, "b": "x"}]
