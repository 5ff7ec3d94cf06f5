"""The copies of a data set that records were made on, and how a table names the one that it shows."""

from typing import Any

from uvit.data.catalogue import CATALOGUE
from uvit.data.masks import MASK_SETS
from uvit.runs.records import Copies, Facts, Record

TINY_SAMPLE = 1000  # a copy with fewer training images is shown, and counts towards no verdict


def title(dataset: str) -> str:
    return CATALOGUE[dataset].title if dataset in CATALOGUE else MASK_SETS.get(dataset, dataset)


def copies_of(records: list[Record]) -> list[Copies]:
    """A baseline, which learnt from no data, has no copy of its own where models were scored on its data."""

    def tells_less(record: Record) -> tuple[bool, int, bool, str]:
        return record.copies.pretraining is None, -record.format_version, "holdout" in record.job, record.name

    copies: list[Copies] = []
    for record in sorted(records, key=tells_less):
        if not any(record.is_on(*copy) for copy in copies):
            copies.append(record.copies)
    return copies


def _is_unverified(facts: Facts) -> bool:
    # Format 1, whose records name a folder, took any files of the right number for official.
    only_counted = "folder" in facts and facts["layout"] in ("folders", "files") and facts["name"] != "shapes"
    return facts["name"] in (*CATALOGUE, *MASK_SETS) and (only_counted or not facts["official"])


def _label(facts: Facts, images: int | None) -> str:
    if not _is_unverified(facts):
        return title(facts["name"])
    flaw = ""
    if images and (known := CATALOGUE.get(facts["name"])):
        if images < known.train_images:
            flaw = " (tiny sample)" if images < TINY_SAMPLE else " (sample)"
        elif known.side and facts["layout"].startswith("JPEG"):
            flaw = " (JPEG)"
    return f"{title(facts['name'])}†{flaw}"


def data_columns(copy: Copies, validation: bool = False) -> dict[str, Any]:
    """`data` is the copy's label, and `about` its footnote. A sweep's record counts two parts of the training set."""
    facts, learnt_from = copy.known[0], copy.known[-1]
    unit = "characters" if facts["layout"] == "text" else "images"
    trained, scored = facts.get(f"train_{unit}"), facts.get(f"eval_{unit}")
    label = _label(facts, facts.get("train_images", 0) + (facts.get("eval_images", 0) if validation else 0))
    sizes = {"training": trained, "validation" if validation else "evaluation": scored}
    counts = " and ".join(f"{size:,} {split}" for split, size in sizes.items() if size)
    words = [f"{counts} {unit} ({facts['layout']})"]
    if _is_unverified(facts):
        words.append("not checked against the official release")
    if tiny := label.endswith("(tiny sample)") and facts["name"] in CATALOGUE:
        words.append("too few to be evidence")
    if facts["layout"] == "files" and "folder" in facts:
        words.append("masks resized by torch's nearest")
    if learnt_from["name"] != facts["name"]:
        words.append(f"models trained on {_label(learnt_from, learnt_from.get('train_images'))}")
    return {"data": label, "about": ", ".join(words), "tiny": tiny}
