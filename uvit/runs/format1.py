"""What records, weights and unfinished runs of format 1 need in order to open.

Its fingerprints hashed a data set's files, not its images, and its runs saw the images in the files' order. A data set
gives that fingerprint, and the time since which its files are unchanged, as `facts["formerly"]`.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from uvit.models.weights import embedded_config
from uvit.runs.job import joined
from uvit.system.storage import timestamp
from uvit.training.checkpoints import read_checkpoint

if TYPE_CHECKING:
    from uvit.runs.records import Facts, Record


def is_same_copy(fingerprint: str, written: str, facts: "Facts") -> bool:
    """Whether something written at that time, with that fingerprint of either format, is of the copy `facts`."""
    former = facts.get("formerly", {})
    return fingerprint == facts["fingerprint"] or (
        fingerprint == former.get("fingerprint") and former["since"] <= written
    )


def are_weights_of(path: Path, model: dict[str, Any]) -> bool:
    """Its records kept no hash of their weights, so only the shape can be checked."""
    return embedded_config(path).get("model_args") == {name: value for name, value in model.items() if name != "source"}


def begun_fingerprint(own: "Facts", pretraining: "Facts | None", folder: Path, first: "Record | None") -> str | None:
    """The old fingerprint, if the job's checkpoints in `folder` or its `first` record saw the data in the old order."""
    if "formerly" not in own:
        return None
    copies = [own, pretraining] if pretraining else [own]
    former = joined(*(copy.get("formerly", copy)["fingerprint"] for copy in copies))
    for path in sorted(folder.rglob("step-*.safetensors")):
        if checkpoint := read_checkpoint(path):
            unchanged = is_same_copy(own["formerly"]["fingerprint"], timestamp(path.stat().st_mtime), own)
            return former if unchanged and checkpoint[1]["fingerprint"] == former else None
    return former if first and (first.format_version == 1 or first.data.get("order") == "stored") else None
