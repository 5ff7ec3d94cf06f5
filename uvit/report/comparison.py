"""What `uvit compare`, `uvit.compare` and the compare notebook all show."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure

from uvit.experiments.selection import OPTIMIZERS
from uvit.models.matching import MATCH_TOLERANCE, mismatch_in_words
from uvit.report import footnotes, style
from uvit.report.formats import Table
from uvit.report.intervals import mean_and_interval
from uvit.report.tables import HEADINGS, KEYS, SETTING, make_table, paired_leads, results_table
from uvit.report.training_plots import rate_curves
from uvit.runs.job import digest

SIZES = {"parameters": ("Parameters", "parameters"), "flops": ("MFLOPs", "FLOPs")}  # the column, and the word
SHORT_HEADINGS = {"Parameters": "Params", "Learning rate": "LR", "Weight decay": "WD"}
IN_EVERY_CAPTION = ("epochs", "batch_size", "img_size", "patch_size", "optimizer", "weight_decay", "dropout")


def metric_of(runs: pd.DataFrame) -> str:
    return "loss" if runs.context.notna().any() else "top1"


def file_stem(runs: pd.DataFrame) -> str:
    """Such as compare_cifar100_demo_muon_1a2b3c4d5e. Other models, settings, seeds or images give another."""
    first = runs.iloc[0]
    words = re.sub(r"[^a-z0-9]+", "_", " ".join([first.dataset[:40], first.budget, *runs.optimizer.unique()]).lower())
    searches = [*map(list, runs.tuned), *runs.trials.astype(str), *runs.matched]
    copies = sorted(runs["copy"].dropna().unique())
    return f"compare_{words}_{digest({'jobs': list(runs.id), 'copies': copies, 'searches': searches})}"


def _in_words(setting: str) -> str:
    return "learning rate" if setting == "lr" else setting.replace("_", " ")


def _tuned(runs: pd.DataFrame) -> list[str]:
    return list(dict.fromkeys(name for names in runs.tuned for name in names))


def _listed(items: Any, last: str = "and") -> str:
    *others, final = dict.fromkeys(items)
    return f"{', '.join(others)} {last} {final}" if others else final


def _models(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each model of each section, in the order of `results_table`."""
    grouped = runs.groupby(KEYS, sort=False, observed=True)
    models = grouped[["optimizer", "trials", "rate_from", "matched", *_tuned(runs)]].first()
    return models.assign(seconds=grouped.seconds.median()).reset_index()


def _results(runs: pd.DataFrame, baseline: str) -> Table:
    """The numbers, a column for each."""
    table = results_table("", runs, [metric_of(runs)], baseline, flops=True)
    models = _models(runs)
    tuned = {_in_words(name).capitalize(): models[name].astype(float) for name in _tuned(runs)}
    table.cells = table.cells.assign(**tuned, Trials=models.trials, Seconds=models.seconds)
    table.formats |= dict.fromkeys(tuned, ".3g") | {"Learning rate": "g", "Trials": ".0f"}
    table.formats["Seconds"] = ",.1f" if models.seconds.min() < 10 else ",.0f"
    return table


def summary(runs: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """The numbers of `blocks_table`, under the names of the columns of `uvit.records()`."""
    metric, models = metric_of(runs), _models(runs)
    heading = HEADINGS[metric][0]
    names = {heading: metric, f"{heading} SD": f"{metric}_sd", "Seeds": "seeds", f"Lead over {baseline}": "lead"}
    names |= {"95% low": "lead_low", "95% high": "lead_high", "Parameters": "parameters", "MFLOPs": "flops"}
    cells = _results(runs, baseline).cells
    numbers = cells.reindex(columns=list(names)).rename(columns=names).apply(pd.to_numeric, errors="coerce")
    rows = models[["model", "optimizer", "scale"]].assign(shape=cells.Shape).join(numbers)
    rows = rows.assign(flops=(1e6 * rows.flops).round()).join(models[["seconds", *_tuned(runs), "trials"]])
    return rows.assign(at_edge=models.rate_from == "edge")


def _values(runs: pd.DataFrame, name: str) -> str:
    return _listed((f"{value:g}" for value in runs[name].dropna()), "or")


def _training(runs: pd.DataFrame) -> str:
    """A sentence on the data, the schedule, the optimiser, and any setting that departs from the preset."""
    tuned = _tuned(runs)
    if metric_of(runs) == "loss":
        view = f"with a context of {_values(runs, 'context')}"
        length = f"{_listed(f'{steps:,.0f}' for steps in runs.epochs * runs.epoch_steps)} steps"
    else:
        view = f"at {_values(runs, 'img_size')} px in patches of {_values(runs, 'patch_size')}"
        length = f"{_values(runs, 'epochs')} epoch{'s' * int(runs.epochs.max() > 1)}"
    recipe = [f"batch size {_values(runs, 'batch_size')}", "warm-up and cosine decay"]
    recipe += [f"{_in_words(name)} {_values(runs, name)}" for name in ("weight_decay", "dropout") if name not in tuned]
    changes = dict.fromkeys(each for listed in runs.changes for each in listed)
    recipe += [f"{name}={value}" for name, value in changes if name not in (*IN_EVERY_CAPTION, *tuned)]
    optimizers = _listed(runs.optimizer.map(OPTIMIZERS), "or")
    return f"Models train on {runs.data.iloc[0]} {view}, for {length} with {optimizers} ({', '.join(recipe)})."


def _caption(runs: pd.DataFrame, baseline: str, seeds: pd.Series) -> str:
    tuned = _tuned(runs)
    scored = "Test loss (nats per character)" if metric_of(runs) == "loss" else "Test top-1 accuracy (%)"
    over = f"{seeds.max()} seeds" if seeds.nunique() == 1 else "seeds"
    spread = f"mean ± SD over {over}" if seeds.max() > 1 else "one seed" if seeds.max() else "not run"
    matched = _listed(SIZES[name][1] for name in runs.matched)
    sentences = [f"{scored} with {matched} matched to {baseline}: {spread}, the best in bold.", _training(runs)]
    if tuned:
        counts = runs.trials[runs.trials > 0]
        trials = _listed((f"{count:.0f}" for count in counts.agg(["min", "max"])), "to") if len(counts) else "no"
        sentences.append(
            f"Each had the same search of the {_listed(map(_in_words, tuned))}: {trials} trials, "
            "scored on a tenth held out of the training set."
        )
    return " ".join(sentences)


def _section_titles(models: pd.DataFrame) -> pd.Series:
    parts = [models.data] * (models.data.nunique() > 1) + [models.method]
    if "scale" in models and models.scale.nunique() > 1:
        parts.append(models.scale.astype(str) + " size")
    return pd.Series([", ".join(filter(None, words)) for words in zip(*parts, strict=True)])


def _with_interval(text: pd.DataFrame, lead: str) -> pd.Series:
    if "95% low" not in text:
        return text[lead]
    return text[lead] + (" [" + text["95% low"] + ", " + text["95% high"] + "]").where(text["95% low"] != "", "")


def _mismatches(cells: pd.DataFrame, models: pd.DataFrame, baseline: str) -> list[str]:
    notes = []
    for (_, _, scale), section in models.groupby(SETTING, sort=False, observed=True):
        matched = section.matched.iloc[0]
        column = SIZES[matched][0]
        sizes = cells.reindex(columns=[column])[column][section.index].astype(float).set_axis(section.model)
        where = f" at the {scale} size" * (models.scale.nunique() > 1)
        notes += [
            mismatch_in_words(model, baseline + where, excess, matched)
            for model, excess in (sizes / sizes[baseline] - 1).items()
            if abs(excess) > MATCH_TOLERANCE
        ]
    return list(dict.fromkeys(notes))


def _timing(runs: pd.DataFrame) -> list[str]:
    if not len(hardware := runs.hardware.dropna().unique()):
        return []
    caution = " They come from more than one machine, and cannot be compared." * (len(hardware) > 1)
    return [f"Seconds are the median for one training, on {_listed(hardware, 'or')}.{caution}"]


def blocks_table(runs: pd.DataFrame, baseline: str, name: str | None = None) -> Table:
    """A section for each optimiser and size, whose rows must be together in `runs`. The label is `tab:name`."""
    metric, models, results = metric_of(runs), _models(runs), _results(runs, baseline)
    heading, decimals = HEADINGS[metric]
    cells, text, lead = results.cells, results.text(), f"Lead over {baseline}"

    shown = pd.DataFrame({"Model": text.Model, "Shape": text.Shape.str.replace("x", "×")})
    shown = shown.join(text.filter(["Parameters", "MFLOPs", "Seconds"]))
    shown[heading] = text[heading]
    if (sd := text.get(f"{heading} SD")) is not None:
        shown[heading] += (" ± " + sd).where(sd != "", "")
    if lead in text:
        shown[lead] = _with_interval(text, lead)
    sometimes = [f"{baseline} on these seeds"] + ["Seeds"] * (cells.Seeds.nunique() > 1)
    shown = shown.join(text.filter([*sometimes, *(_in_words(each).capitalize() for each in _tuned(runs))]))
    at_edge = models.rate_from == "edge"
    shown["Trials"] = at_edge.map({True: "‡", False: ""}) + text.Trials
    shown = shown.loc[:, (shown != "").any()].rename(columns=SHORT_HEADINGS).set_axis(_section_titles(models))

    scores = pd.to_numeric(cells[heading], errors="coerce").round(decimals) * (-1 if metric == "loss" else 1)
    best = scores == scores.groupby([models[key] for key in SETTING], observed=True).transform("max")
    notes = _mismatches(cells, models, baseline) + [note for note in results.notes if not note.startswith("edge")]
    if at_edge.any():
        notes.append("‡ The best trial lay at an end of the values tried, so a better one may lie beyond.")
    legend = "Shape is layers × heads × width, and FLOPs are those of one example's forward pass."
    if lead in shown:
        legend += " A lead is the mean difference between runs of one seed, and positive is better."
    if "95% low" in text:
        legend += " In brackets is its 95% t interval."
    return Table(
        _caption(runs, baseline, cells.Seeds),
        cells,
        notes + _timing(runs),
        results.formats,
        background=[legend, *footnotes.data_sets(runs), footnotes.budgets(runs)],
        in_every_row={"Settings": footnotes.all_settings(runs)},
        shown=shown,
        bold={(int(number), heading) for number in best.index[best]},
        label=f"tab:{name or file_stem(runs)}",
    )


def leads_table(runs: pd.DataFrame, name: str | None = None) -> Table:
    """Each model's lead over each of those before it."""
    models, metric = list(runs.model.unique()), metric_of(runs)
    heading, decimals = HEADINGS[metric]
    later = [
        paired_leads(runs[runs.model.isin(models[index:])], each, metric).assign(over=each)
        for index, each in enumerate(models)
    ]
    sections = [key for key in SETTING if key != "scale" or runs.scale.nunique() > 1]
    pairs = pd.concat(later).sort_values(sections, kind="stable")
    leads = mean_and_interval(pairs.set_index([*sections, "model", "over", "seed"]).lead)
    numbers = {"mean": "Lead", "low": "95% low", "high": "95% high"}
    cells = leads[leads.seeds > 0].reset_index().rename(columns=lambda name: numbers.get(name, name.capitalize()))
    formats = dict.fromkeys(numbers.values(), f"+.{decimals}f") | {"Seeds": ".0f"}
    table = make_table("", cells, formats, runs)
    text = Table("", cells, formats=formats).text().reindex(columns=cells.columns)[: len(cells)].astype(str)
    shown = text[["Model", "Over"]].assign(Lead=_with_interval(text, "Lead"), Seeds=text.Seeds)
    intervals = ", with 95% t intervals" if (cells.Seeds > 1).any() else ""
    return Table(
        f"Paired leads in {heading.lower()}{intervals}. Positive is better. {_training(runs)}",
        table.cells,
        table.notes,
        formats,
        background=[*footnotes.data_sets(runs), footnotes.budgets(runs)],
        in_every_row={"Settings": footnotes.all_settings(runs)},
        shown=shown.set_axis(_section_titles(cells.rename(columns=str.lower))),
        label=f"tab:{name or file_stem(runs)}_leads",
    )


def search_plot(sweeps: pd.DataFrame) -> Figure:
    """With several settings, a panel for each: a dot for every trial, and a line through the best at each value."""
    metric, tuned = metric_of(sweeps), _tuned(sweeps)
    if len(tuned) < 2:
        return rate_curves(sweeps, metric)
    sections = sweeps.groupby(SETTING, sort=False, observed=True)
    figure = Figure((style.TEXT_WIDTH, 0.6 + 2.2 * len(sections)))
    figure.set_label("Each model's score on the validation split against each setting that was searched")
    grid = figure.subplots(len(sections), len(tuned), squeeze=False, sharey="row")
    for row, (section, trials) in zip(grid, sections, strict=True):
        trials = trials[trials.status == "done"]
        for axes, name in zip(row, tuned, strict=True):
            ticks = sorted(trials[name].unique())  # evenly spaced, since a setting may be 0
            for model, tried in trials.assign(x=trials[name].map(ticks.index)).groupby("model", sort=False):
                best = tried.groupby("x")[metric].agg("min" if metric == "loss" else "max")
                (line,) = axes.plot(best.index, best, **style.look(model))
                axes.plot(tried.x, tried[metric], ".", color=line.get_color(), alpha=0.5)
            axes.set_xticks(range(len(ticks)), [f"{tick:.3g}" for tick in ticks])
            axes.set(xlabel=_in_words(name).capitalize(), title=style.plain(", ".join(filter(None, section))))
        row[0].set_ylabel("Validation top-1 (%)" if metric == "top1" else "Validation loss (nats)")
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    if lines:
        figure.legend(lines.values(), lines, loc="outside upper center", ncols=min(4, len(lines)))
    return figure


def write_files(runs: pd.DataFrame, sweeps: pd.DataFrame, folder: Path) -> tuple[Path, Table, Table]:
    """Write the table, the leads and the plot of the search. Returns what their names begin with, and the tables."""
    stem = folder / file_stem(runs)
    blocks, leads = blocks_table(runs, baseline=runs.model.iloc[0]), leads_table(runs)
    style.write(stem, blocks)
    style.write(Path(f"{stem}_leads"), leads)
    with rc_context():  # which leaves the caller's own plots as they were
        style.use_style()
        style.write(Path(f"{stem}_rates"), search_plot(sweeps), sweeps)
    return stem, blocks, leads
