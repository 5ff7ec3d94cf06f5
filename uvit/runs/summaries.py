"""A job before it runs and its record afterwards, in a line of text."""

from uvit.models.spec import count_parameters
from uvit.runs.job import Job
from uvit.runs.records import Record
from uvit.runs.workspace import Workspace


def announcement(job: Job, workspace: Workspace) -> str:
    """What the flags came to."""
    words = [f"{job.kind} on {job.dataset}" if job.dataset else job.kind]
    if spec := job.spec:
        source = job.training or job
        classes, _ = workspace.describe(str(source.dataset), source.folder)
        view = f"context {spec.context}" if spec.context else f"{spec.img_size} px, patch {spec.patch_size}"
        extras = (", tanh head" if spec.pre_logits else "") + (", QK-norm" if spec.qk_norm else "")
        words.append(f"{spec.arch} {spec.shape} ({view}{extras}), {count_parameters(spec, classes):,} parameters")
    if recipe := job.recipe:
        rates = " or ".join(f"{rate:g}" for rate in job.rates or [recipe.lr]) + (" or beyond" if job.extend else "")
        words.append(f"{'Muon' if recipe.optimizer else 'AdamW'} at learning rate {rates}")
        words.append(f"{recipe.epochs} epochs, batch {recipe.batch_size}")
    if job.model and job.holdout:
        words.append("scored on a validation split")
    return f"Budget {job.budget}, seed {job.seed}: {'; '.join(words)}"


def summary(record: Record) -> str:
    names = ("top1", "loss", "rank_pre_head", "rank_post_head", "lr", "pixel_acc", "miou", "map")
    words = [f"{name} {record.metrics[name]:.4g}" for name in names if record.metrics.get(name) is not None]
    if record.metrics.get("lr_at_edge"):
        words.append("the rate is at the edge of its grid")
    if record.failed:
        words.append("failed to train")
    return f"{record.id}: {', '.join(words) if words and record.status == 'done' else record.status}"


def difference(record: Record, workspace: Workspace) -> str:
    """How a repeated job compares with its first record, on the same copy of the data if there is one."""
    earlier = [other for other in workspace.results.records(record.id) if other.name != record.name]
    if not earlier:
        return "There is no earlier record to compare with."
    first = min(earlier, key=lambda other: not other.is_on(*record.copies))
    pairs = {name: (first.metrics.get(name), value) for name, value in record.metrics.items()}
    lines = [f"  {name}: {a:.6g} -> {b:.6g} ({b - a:+.3g})" for name, (a, b) in pairs.items() if None not in (a, b)]
    copy = "" if first.is_on(*record.copies) else ", made on another copy of the data"
    return "\n".join([f"Against {first.name}{copy}:", *lines])
