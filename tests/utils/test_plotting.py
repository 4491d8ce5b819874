import warnings

import matplotlib
from matplotlib.figure import Figure

from biacnet_jax.utils.plotting import save_figure, use_plot_style


def test_plotting_restores_rcparams_backend_and_warning_filters(tmp_path):
    def get_global_state():
        # Indexing `rcParams` by "backend" would select one.
        settings = dict(dict.items(matplotlib.rcParams))
        return settings, list(warnings.filters)

    with matplotlib.rc_context({"font.size": 31}):
        expected_state = get_global_state()
        with use_plot_style():
            assert matplotlib.rcParams["font.size"] != 31
            figure = Figure(figsize=(1, 1))
            figure.text(0, 0, "病")  # A glyph that the font lacks.
            save_figure(tmp_path / "figure", figure)
        assert get_global_state() == expected_state
