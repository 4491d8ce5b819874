import json

import pytest

import biacnet_jax as biacnet
from biacnet_jax.utils.csv_files import read_csv, write_csv
from tests.helpers import assert_user_error


@pytest.fixture
def perfect_rows(finished_run):
    """The ground truth as another tool might write it: other paths, other case, other order."""
    rows = reversed(read_csv(finished_run / "predictions.csv"))
    return [[f"C:\\data\\{row['path'][:-4]}.jpg", row["label"].upper()] for row in rows]


def test_compare_matches_external_table_with_run(finished_run, perfect_rows, cli, tmp_path):
    table_path, output_path = tmp_path / "external.csv", tmp_path / "out.json"
    write_csv(table_path, ["Image", "y_pred"], perfect_rows)
    result = cli("compare", table_path, finished_run, finished_run, "--out", output_path)
    assert "McNemar" in result.out

    comparison = json.loads(output_path.read_text())
    expected = json.loads((finished_run / "metrics.json").read_text())["test"]
    external_model, run_model, _ = comparison["models"]
    assert (external_model["accuracy"], external_model["auroc"]) == (1, None)
    for metric in ("accuracy", "macro_f1", "auroc"):
        assert run_model[metric] == pytest.approx(expected[metric])
        assert run_model["intervals"][metric] == pytest.approx(expected["intervals"][metric])

    rows = read_csv(finished_run / "predictions.csv")
    error_count = sum(row["label"] != row["prediction"] for row in rows)
    pair, _, identical_pair = comparison["pairs"]
    assert pair["accuracy"] == pytest.approx(error_count / 8)
    assert pair["p"] == pytest.approx(min(2 * 0.5**error_count, 1))
    assert pair["p_holm"] == min(3 * pair["p"], 1) and identical_pair["p"] == 1


def test_compare_rejects_invalid_tables(finished_run, perfect_rows, cli, tmp_path):
    paths = [path for path, _ in perfect_rows]
    for header, rows, message in [
        (["prediction"], perfect_rows[1:], "not evaluated on the same images"),
        (["prediction"], [*perfect_rows, perfect_rows[0]], "several rows"),
        (["prediction"], [[x, "0"] for x in paths], "Write the classes as"),
        (["prediction", "label"], [[*x, "round"] for x in perfect_rows], "labels are missing or"),
        (["P Round"], [[x, "3.2"] for x in paths], "probability from 0 to 1"),
        (["score"], perfect_rows, "needs a prediction"),
        (["p_round"], [[x, "0.2"] for x in paths], "p_ column for each class"),
        (["p_0", "p_1"], [[x, "0.2", "0.8"] for x in paths], "Write the classes as"),
    ]:
        write_csv(tmp_path / "external.csv", ["path", *header], rows)
        assert_user_error(cli("compare", finished_run, tmp_path / "external.csv"), message)


def test_compare_needs_two_sources(finished_run):
    with pytest.raises(biacnet.UserError, match="two runs"):
        biacnet.compare([finished_run])


def test_compare_completes_binary_probabilities_and_merges_groups(tmp_path):
    rows = [[f"{index}.png", "ab"[index % 2], 0.1 + index / 10] for index in range(8)]
    paths, header = [tmp_path / "one.csv", tmp_path / "both.csv"], ["path", "label", "p_b", "group"]
    write_csv(paths[0], header, ([*row, index // 2] for index, row in enumerate(rows)))
    write_csv(
        paths[1],
        [*header, "p_a"],
        ([*row, max(index, 2), 1 - row[2]] for index, row in enumerate(rows)),
    )
    for comparison in (biacnet.compare(paths), biacnet.compare(paths[::-1])):
        first, second = (model | {"name": ""} for model in comparison["models"])
        assert first == second and first["auroc"] == 10 / 16 and comparison["groups"] == 3
