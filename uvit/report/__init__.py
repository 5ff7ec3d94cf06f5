"""From records to tables, figures and verdicts: all that the notebooks use."""

from uvit.analysis.layers import nonlinearity
from uvit.analysis.segmentation import centred_blob
from uvit.data.bundled import draw_shapes
from uvit.models.spec import count_macs, count_parameters
from uvit.report import propositions, verdicts
from uvit.report.claims import CLAIMS, QUESTIONS, over_the_best_rival, parts_of
from uvit.report.diagram import layer_diagrams
from uvit.report.formats import Table
from uvit.report.judging import judge, overall, verdict_table
from uvit.report.leads import best_of_each, evidence, finding, paired
from uvit.report.model_plots import (
    attention_grid,
    details,
    pair_title,
    photographs,
    weight_densities,
    weight_findings,
    weight_spreads,
)
from uvit.report.runs import collect, reported
from uvit.report.study import Study, save
from uvit.report.style import COLOURS, finish, look, panels, use_style
from uvit.report.tables import leads_table, results_table, sweep_table
from uvit.report.training_plots import claim_plot, forest, lead_against_size, learning_curves, rate_axis, rate_curves
from uvit.runs.analyse import attention_maps
from uvit.system.paths import SOURCES
