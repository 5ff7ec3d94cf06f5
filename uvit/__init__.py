"""AttenFeed and uViT: a Vision Transformer whose attention and feed-forward layers are one module."""

from uvit.analysis.attention import cls_attention
from uvit.analysis.predict import classify
from uvit.analysis.rank import normalized_rank
from uvit.analysis.segmentation import segmentation_scores
from uvit.models.attenfeed import AttenFeed
from uvit.models.registry import create_model
from uvit.models.weights import load_model
from uvit.runs.frame import records

__all__ = [
    "AttenFeed",
    "classify",
    "cls_attention",
    "create_model",
    "load_model",
    "normalized_rank",
    "records",
    "segmentation_scores",
]
