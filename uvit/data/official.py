"""The official files of the four small data sets, checked and downloaded by torchvision."""

from pathlib import Path

from torchvision import datasets
from torchvision.datasets.utils import check_integrity

from uvit.data.splits import ArraySplit, Stored
from uvit.system.errors import UvitError


class LabelledSTL10(datasets.STL10):
    def _check_integrity(self) -> bool:
        """Of this split alone. torchvision's also hashes the 2.8 GB of unlabelled images, which we never read."""
        files = [(name, md5) for name, md5 in self.train_list + self.test_list if name.startswith(self.split)]
        return all(check_integrity(Path(self.root, self.base_folder, name), md5) for name, md5 in files)


# torchvision's reader, and the file or folder that shows a copy is there.
OFFICIAL = {
    "cifar10": (datasets.CIFAR10, "cifar-10-batches-py"),
    "cifar100": (datasets.CIFAR100, "cifar-100-python"),
    "svhn": (datasets.SVHN, "train_32x32.mat"),
    "stl10": (LabelledSTL10, "stl10_binary"),
}


def read_official(name: str, folder: Path, download: bool = False) -> Stored | None:
    reader, marker = OFFICIAL[name]
    if not (download or (folder / marker).exists()):
        return None
    splits = []
    for split in ("train", "test"):
        try:
            if name.startswith("cifar"):
                loaded = reader(folder, train=split == "train", download=download)
                splits.append(ArraySplit(loaded.data.transpose(0, 3, 1, 2), loaded.targets))
            else:
                loaded = reader(folder, split=split, download=download)
                splits.append(ArraySplit(loaded.data, loaded.labels))
        except (RuntimeError, OSError, EOFError) as error:
            if download:
                raise UvitError(f"Could not download {name} into {folder}: {error}") from error
            raise UvitError(
                f"The official {name} files ({marker}) in {folder} are incomplete or fail their checksums. "
                f"`uvit download {name}` fetches them again."
            ) from error
    classes = list(getattr(loaded, "classes", "0123456789"))
    return Stored(classes, splits[0], splits[1], "official files", official=True)
