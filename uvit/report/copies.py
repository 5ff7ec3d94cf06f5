"""The copies of a data set that records were made on: their labels, and which is best."""

from typing import Any, NamedTuple

from uvit.data.catalogue import CATALOGUE
from uvit.data.masks import MASK_SETS
from uvit.report.verdicts import TINY_SAMPLE
from uvit.runs.records import Copies, Facts, Record


def title(dataset: str) -> str:
    return CATALOGUE[dataset].title if dataset in CATALOGUE else MASK_SETS.get(dataset, dataset)


class Faults(NamedTuple):
    """What is amiss with a copy of a known data set, the worst first."""

    tiny_sample: bool
    sample: bool
    jpeg: bool
    unverified: bool

    @classmethod
    def of(cls, facts: Facts) -> "Faults":
        known = CATALOGUE.get(facts["name"])
        images = facts.get("train_images")
        # Format 1, whose records name a folder, took any files of the right number for official.
        only_counted = "folder" in facts and facts["layout"] in ("folders", "files") and facts["name"] != "shapes"
        unverified = facts["name"] in (*CATALOGUE, *MASK_SETS) and (only_counted or not facts["official"])
        if not (known and images and unverified):
            return cls(False, False, False, unverified)
        is_jpeg = bool(known.side) and facts["layout"].startswith("JPEG")
        return cls(images < TINY_SAMPLE, images < known.train_images, is_jpeg, True)


def _label(facts: Facts) -> str:
    tiny, sample, jpeg, unverified = Faults.of(facts)
    worst = " (tiny sample)" if tiny else " (sample)" if sample else " (JPEG)" if jpeg else ""
    return title(facts["name"]) + ("†" if unverified else "") + worst


def _about(copies: Copies) -> str:
    facts, learnt_from = copies.known[0], copies.known[-1]
    faults = Faults.of(facts)
    unit = "characters" if facts["layout"] == "text" else "images"
    sizes = {"training": facts.get(f"train_{unit}"), "evaluation": facts.get(f"eval_{unit}")}
    counts = " and ".join(f"{size:,} {split}" for split, size in sizes.items() if size)
    words = [f"{counts} {unit} ({facts['layout']})"]
    if faults.unverified:
        words.append("not checked against the official release")
    if faults.tiny_sample:
        words.append("too few to be evidence")
    if facts["layout"] == "files" and "folder" in facts:
        words.append("masks resized by torch's nearest")
    if learnt_from["name"] != facts["name"]:
        words.append(f"models trained on {_label(learnt_from)}")
    return ", ".join(words)


def copies_of(records: list[Record]) -> list[tuple[Copies, dict[str, Any]]]:
    """Best first, each with the columns that describe it. A baseline, which learnt from no data, has no copy of its
    own where models were scored on its data: it stands beside each set of them."""
    copies: list[Copies] = []
    for record in sorted(records, key=_how_little_it_tells):
        if not any(record.is_on(*copy) for copy in copies):
            copies.append(record.copies._replace(own=_without_holdout(record)))
    copies.sort(key=lambda copy: [(Faults.of(facts), "folder" in facts) for facts in copy.known])
    labels = [_label(copy.known[0]) for copy in copies]
    described = []
    for rank, (copy, label) in enumerate(zip(copies, labels, strict=True)):
        fingerprint = " ".join(facts["fingerprint"][:8] for facts in copy.known)
        label = label if labels.count(label) == 1 else f"{label} {fingerprint}"
        columns = {"data": label, "copy": rank, "fingerprint": fingerprint, "about": _about(copy)}
        described.append((copy, columns | {"tiny": Faults.of(copy.known[0]).tiny_sample}))
    return described


def _without_holdout(record: Record) -> Facts | None:
    """A sweep's run counts the two parts of the training set, and knows nothing of the test set."""
    own = record.copies.own
    if not (own and record.job["kind"] == "train" and "holdout" in record.job):
        return own
    unit = "characters" if own["layout"] == "text" else "images"
    return own | {f"train_{unit}": own[f"train_{unit}"] + own[f"eval_{unit}"], f"eval_{unit}": None}


def _how_little_it_tells(record: Record) -> tuple[bool, int, bool]:
    return record.copies.pretraining is None, -record.format_version, bool(record.job.get("holdout"))
