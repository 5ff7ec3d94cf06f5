"""The ViT classifiers of the transformers library, such as google/vit-base-patch16-224, in timm's terms."""

from typing import Any

import torch
from torch import Tensor

from uvit.models.registry import ANY_SHAPE
from uvit.system.errors import require

TRANSFORMERS_NAMES = {
    "vit.embeddings.cls_token": "cls_token",
    "vit.embeddings.position_embeddings": "pos_embed",
    "vit.embeddings.patch_embeddings.projection": "patch_embed.proj",
    "vit.encoder.layer": "blocks",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "vit.layernorm": "norm",
    "classifier": "head",
}


def timm_config(config: dict[str, Any], preprocessor: dict[str, Any]) -> dict[str, Any]:
    require(config["hidden_act"] == "gelu", f"Only GELU ViTs load, and this one uses {config['hidden_act']}")
    labels = config["id2label"]
    size = config["image_size"]
    return {
        "architecture": ANY_SHAPE,
        "num_classes": len(labels),
        "label_names": [labels[str(index)] for index in range(len(labels))],
        "model_args": {
            "arch": "vit",
            "depth": config["num_hidden_layers"],
            "num_heads": config["num_attention_heads"],
            "embed_dim": config["hidden_size"],
            "mlp_ratio": config["intermediate_size"] / config["hidden_size"],
            "img_size": size,
            "patch_size": config["patch_size"],
            "norm_eps": config["layer_norm_eps"],
        },
        "pretrained_cfg": {
            "input_size": (3, size, size),
            "mean": preprocessor["image_mean"],
            "std": preprocessor["image_std"],
            "crop_pct": 1.0,
        },
    }


def timm_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in tensors.items():
        if ".query." in name:
            tensor = torch.cat([tensors[name.replace("query", part)] for part in ("query", "key", "value")])
            name = name.replace("attention.attention.query", "attn.qkv")
        elif ".key." in name or ".value." in name:
            continue
        for theirs, ours in TRANSFORMERS_NAMES.items():
            name = name.replace(theirs, ours)
        renamed[name] = tensor
    return renamed
