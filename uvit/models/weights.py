"""Weights on disk, in timm's hub layout; and the public ViTs of the transformers library."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from uvit.errors import UvitError, require
from uvit.models.architectures import Transformer
from uvit.models.registry import ANY_SHAPE
from uvit.models.spec import ModelSpec
from uvit.storage import write_atomically

WEIGHTS_FILE = "model.safetensors"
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


def save_model(
    model: Transformer, spec: ModelSpec, classes: Sequence[str], preprocessing: dict[str, Any], folder: Path
) -> None:
    config = {
        "architecture": ANY_SHAPE,
        "num_classes": len(classes),
        "label_names": list(classes),
        "model_args": spec.arguments(),
        "pretrained_cfg": {
            **preprocessing,
            "input_size": [3, spec.img_size, spec.img_size],
            "fixed_input_size": True,
            "first_conv": "patch_embed.proj",
            "classifier": "head.fc2" if spec.pre_logits else "head",
        },
    }
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    write_atomically(folder / "config.json", json.dumps(config, indent=1).encode())
    # The weights file holds the configuration too, so that it can travel alone.
    write_atomically(folder / WEIGHTS_FILE, save(tensors, metadata={"config": json.dumps(config)}))


def find_file(source: str | Path, name: str = WEIGHTS_FILE) -> Path:
    """A file of the model at `source`: in a folder, beside a weights file, or downloaded from the hub."""
    path = Path(source).expanduser()
    if path.is_file():
        return path if name == WEIGHTS_FILE else path.with_name(name)
    if path.is_dir():
        return path / name
    missing = f"{source} is not a run's folder, a weights file or a model on the Hugging Face hub"
    require(len(path.parts) == 2 and not path.parent.exists() and path.suffix != ".safetensors", missing)
    try:
        return Path(hf_hub_download(str(source), name))
    except (OSError, ValueError, EntryNotFoundError) as error:
        raise UvitError(f"{missing} with a {name} ({type(error).__name__})") from error


def load_model(source: str | Path) -> Transformer:
    """Load a run's folder, a weights file, or a public ViT by its hub name: strictly, and in evaluation mode.

    The model's `pretrained_cfg` holds its preprocessing and class names.
    """
    file = find_file(source)
    try:
        tensors = load_file(file)
        with safe_open(file, "pt") as opened:
            embedded = (opened.metadata() or {}).get("config")
        config = json.loads(embedded or find_file(source, "config.json").read_bytes())
        if config.get("model_type") == "vit":
            preprocessor = json.loads(find_file(source, "preprocessor_config.json").read_bytes())
            config, tensors = _timm_config(config, preprocessor), _timm_tensors(tensors)
        require("architecture" in config, f"{source} is neither a timm model nor a transformers ViT classifier")
        settings = {key: config[key] for key in ("num_classes", "label_names") if key in config}
        model = timm.create_model(
            config["architecture"],
            pretrained_cfg_overlay={**config["pretrained_cfg"], **settings},
            **{"num_classes": config["num_classes"], **config.get("model_args", {})},
        )
        model.load_state_dict(tensors)
    except (OSError, SafetensorError, json.JSONDecodeError, KeyError, RuntimeError) as error:
        raise UvitError(f"Could not load the model in {source}: {error}") from error
    return model.eval()


def _timm_config(config: dict[str, Any], preprocessor: dict[str, Any]) -> dict[str, Any]:
    require(config["hidden_act"] == "gelu", f"Only GELU ViTs load, and this one uses {config['hidden_act']}")
    labels, size = config["id2label"], config["image_size"]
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


def _timm_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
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
