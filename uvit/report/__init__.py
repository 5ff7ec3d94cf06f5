"""What several notebooks share: their parameters, an experiment's runs, the interval, the style, and saving."""

from uvit.report.collect import reported
from uvit.report.formats import Table
from uvit.report.intervals import lead_in_words, mean_and_interval
from uvit.report.model_plots import attention_grid, details, load_photos, weight_densities, weight_findings, weight_stds
from uvit.report.notebook import describe, load_trained, pair, runs, save, say, setup, sweeps, use_parameters
from uvit.report.style import COLOURS, look, plain
from uvit.report.tables import make_table, results_table, sweep_table
from uvit.report.training_plots import draw_leads, learning_curves, rate_axis, rate_curves, size_axis
