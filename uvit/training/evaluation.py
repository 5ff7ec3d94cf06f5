"""Accuracy and effective rank on the evaluation set."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F

from uvit.analysis.rank import moments, rank_of_spectrum, spectrum_from_moments
from uvit.training.step import Stepper

# The Gram matrix of iNaturalist's 10,000 logits would take 800 MB on every rank.
MAX_RANK_COLUMNS = 2048


@torch.no_grad()
def evaluate(stepper: Stepper, ranks: bool = False) -> tuple[dict[str, float], dict[str, Any]]:
    """Metrics, and with `ranks` also the singular values behind the two ranks. Each image counts once.

    `ranks` also means fp32, so that a record describes the saved weights whatever precision trained them.
    """
    model, feed, machine = stepper.model.eval(), stepper.feed, stepper.machine
    widths = {"pre_head": model.embed_dim, "post_head": model.num_classes} if ranks else {}
    sums = {name: moments(torch.empty(0, width)) for name, width in widths.items() if width <= MAX_RANK_COLUMNS}
    totals = torch.zeros(3, device=machine.device)
    for images, labels in feed.plain(feed.data.test, stepper.micro_batch, machine.rank, machine.ranks):
        with nullcontext() if ranks else stepper.autocast():
            features = model.forward_head(model.forward_features(images), pre_logits=True)
            logits = model.head(features).float()
        totals[0] += len(labels)
        totals[1] += (logits.argmax(1) == labels).sum()
        totals[2] += F.cross_entropy(logits, labels, reduction="sum")
        for name in sums:
            sums[name] += moments((features if name == "pre_head" else logits).cpu())
    count, correct, loss = machine.sum(totals).tolist()
    metrics, spectra = {"top1": 100 * correct / count, "loss": loss / count, "evaluated": int(count)}, {}
    for name, summed in sums.items():
        if (summed := machine.sum(summed)).isfinite().all():
            for label, center in ((name, False), (f"{name}_centred", True)):
                spectrum = spectrum_from_moments(summed, center)
                metrics[f"rank_{label}"] = float(rank_of_spectrum(spectrum))
                spectra[label] = [float(f"{value:.6g}") for value in spectrum]
    return metrics, spectra
