"""Weights on disk, in timm's hub layout."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from timm.models import is_model, model_entrypoint

from uvit.models.architectures import ARCHITECTURES, require_trusted
from uvit.models.cell_blocks import Block, name_of
from uvit.models.registry import ANY_SHAPE
from uvit.models.spec import ModelSpec
from uvit.models.transformers_format import timm_config, timm_tensors
from uvit.models.user_blocks import import_block, parse_name
from uvit.system import paths
from uvit.system.errors import UvitError, require
from uvit.system.storage import write_atomically

WEIGHTS_FILE = "model.safetensors"


class Committed(NamedTuple):
    """Weights in results/weights/. docs/models.md has a row for each."""

    record: str  # the file is named after it
    block: str | None = None  # the module:Class of the layers, if it is none of ARCHITECTURES


SHORT_NAMES = {
    "xvit-cifar10": Committed("train-xvit-6x4x128-cifar10-s0-ab38237172.982c0750"),
    "uvit-cifar10": Committed("train-uvit-6x4x128-cifar10-s0-1868e2b435.982c0750"),
    "vit-small-cifar100": Committed("train-vit-6x4x24-cifar100-s0-b2c79a7235.52b49d35"),
    "uvit-small-cifar100": Committed("train-uvit-6x4x40-cifar100-s0-aa3f1da1b3.52b49d35"),
    "vit-base-cifar100": Committed("train-vit-6x4x48-cifar100-s0-43d823dc28.52b49d35"),
    "uvit-base-cifar100": Committed("train-uvit-6x4x80-cifar100-s0-ab2e51ec04.52b49d35"),
    "vit-large-cifar100": Committed("train-vit-6x4x96-cifar100-s0-af1cf72fb7.52b49d35"),
    "uvit-large-cifar100": Committed("train-uvit-6x4x160-cifar100-s0-4fcc9e260b.52b49d35"),
    "vit-base-tiny_imagenet": Committed("train-vit-6x4x48-tiny_imagenet-s0-c46ab02d09.c9f5f0e0"),
    "uvit-base-tiny_imagenet": Committed("train-uvit-6x4x80-tiny_imagenet-s0-7b62a5b14d.c9f5f0e0"),
}


def save_model(model: Any, spec: ModelSpec, classes: list[str], preprocessing: dict[str, Any], folder: Path) -> None:
    config = {"num_classes": len(classes), "label_names": classes, "model_args": spec.arguments()}
    if not spec.context:
        config |= {"architecture": ANY_SHAPE, "pretrained_cfg": _pretrained_cfg(model, preprocessing)}
    _write(model, config, folder)


def save_transferred(model: Any, classes: list[str], preprocessing: dict[str, Any], folder: Path) -> None:
    """Save a model from `load_model` that has since been given a new head, and perhaps another input size."""
    arguments = model.model_args | {"img_size": model.patch_embed.img_size[0]}
    if "pre_logits" in arguments:
        arguments["pre_logits"] = model.tanh_head
    arguments.pop("num_classes", None)
    config = {"num_classes": len(classes), "label_names": classes, "model_args": arguments}
    config |= {"architecture": model.architecture, "pretrained_cfg": _pretrained_cfg(model, preprocessing)}
    _write(model, config, folder)


def _pretrained_cfg(model: Any, preprocessing: dict[str, Any]) -> dict[str, Any]:
    return {
        **preprocessing,
        "input_size": [3, *model.patch_embed.img_size],
        "fixed_input_size": True,
        "first_conv": "patch_embed.proj",
        "classifier": "head.fc2" if getattr(model, "tanh_head", False) else "head",
    }


def _write(model: Any, config: dict[str, Any], folder: Path) -> None:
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
    if str(source) in SHORT_NAMES:
        path = paths.home() / "results/weights" / f"{SHORT_NAMES[str(source)].record}.safetensors"
        require(path.is_file(), f"{source} comes with a clone of the repository, and is not at {path}")
        return find_file(path, name)
    missing = f"{source} is not a run's folder, a weights file or a model on the Hugging Face hub"
    require(len(path.parts) > 1 or path.suffix, f"{missing}, nor one of ours: {', '.join(SHORT_NAMES)}")
    require(len(path.parts) == 2 and not path.parent.exists() and path.suffix != ".safetensors", missing)
    try:
        return Path(hf_hub_download(str(source), name))
    except (OSError, ValueError, EntryNotFoundError) as error:
        raise UvitError(f"{missing} with a {name} ({type(error).__name__})") from error


def embedded_config(file: Path) -> dict[str, Any]:
    """The configuration inside one of our weights files; empty for anyone else's."""
    try:
        with safe_open(file, "pt") as opened:
            return json.loads((opened.metadata() or {}).get("config", "{}"))
    except (OSError, SafetensorError, json.JSONDecodeError) as error:
        raise UvitError(f"Could not load the model in {file}: {error}") from error


def load_model(source: str | Path, arch: Block | None = None) -> Any:
    """Load a run's folder, a weights file, one of `SHORT_NAMES` or a hub's ViT: strictly, and in evaluation mode.

    The model's `pretrained_cfg` holds its preprocessing and class names. No code is imported on a file's word: a
    model made of your own block loads only if you name the block, as in `arch="my_module:Block"`, or give its class.
    """
    file = find_file(source)
    if str(source) in SHORT_NAMES and not Path(source).exists():
        arch = arch or SHORT_NAMES[str(source)].block
    try:
        config = embedded_config(file) or json.loads(find_file(source, "config.json").read_bytes())
        tensors = load_file(file)
        if config.get("model_type") == "vit":
            preprocessor = json.loads(find_file(source, "preprocessor_config.json").read_bytes())
            config, tensors = timm_config(config, preprocessor), timm_tensors(tensors)
        model = _build(config, name_of(arch) if arch else None)
        model.load_state_dict(tensors)
        model.architecture, model.model_args = config.get("architecture"), config.get("model_args", {})
        model._model_args = dict(model.model_args)  # where timm's save_for_hf looks for the shape
    except (OSError, json.JSONDecodeError, KeyError, RuntimeError, TypeError, AttributeError) as error:
        raise UvitError(f"Could not load the model in {source}: {error}") from error
    return model.eval()


def _build(config: dict[str, Any], arch: str | None) -> Any:
    arguments = dict(config.get("model_args", {}))
    stored = arguments.get("arch")
    if arch and arch not in ARCHITECTURES:  # a block's class is enough: its arguments are stored
        arch = stored if stored and stored.partition("(")[0] == arch else str(parse_name(arch))
    require(arch in (None, stored), f"These weights are of {stored or 'another model'}, not of {arch}")
    if stored is not None:
        require_trusted(stored, is_named=stored == arch)
    names = {key: config[key] for key in ("num_classes", "label_names") if key in config}
    if "context" in arguments:
        model = ModelSpec(**arguments).build(config["num_classes"])
        model.pretrained_cfg = names
        return model
    require(is_model(config.get("architecture", "")), "This is neither a timm model nor a transformers ViT classifier")
    if arch and arch not in ARCHITECTURES:
        arguments["block_fn"] = import_block(arch)[1]
    # Not timm.create_model: it would follow a checkpoint_path or a hub address that the file gave it.
    return model_entrypoint(config["architecture"].partition(".")[0])(
        pretrained=False,
        pretrained_cfg_overlay={**config["pretrained_cfg"], **names},
        **{"num_classes": config["num_classes"], **arguments},
    )
