import numpy as np
import psutil
import pytest
import torch
from harness import bundled, class_folders, pixels, tiny_job, trainer_for
from scipy import stats
from torch.overrides import TorchFunctionMode
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as TF

from uvit.data.augment import DRAWS, OPERATIONS, Augmentation, apply_operation, augment_chunk
from uvit.data.bundled import sample_images
from uvit.data.catalogue import open_data
from uvit.data.feed import Feed, epoch_order
from uvit.data.mixing import mix
from uvit.data.photo_augment import crop_box
from uvit.data.randomness import random_bits, uniforms
from uvit.data.splits import ArraySplit, Data
from uvit.training.recipes import RECIPES
from uvit.training.step import batch_parts

TOY, LARGE = RECIPES["toy"].augmentation, RECIPES["large"].augmentation
PHOTOS = torch.stack(list(sample_images(32).values()))


def alike(ours, theirs):
    return stats.ks_2samp(np.asarray(ours), np.asarray(theirs), method="asymp").pvalue > 1e-3


def test_random_bits_are_splitmix64():
    assert random_bits(0)[0] == 0xE220A8397B1DCDAF  # the generator's published first output for seed 0


def test_uniforms_are_uniform_independent_and_addressed():
    draws = uniforms(0, 2, 7, np.arange(20_000), count=5)
    assert all(stats.kstest(column, "uniform").pvalue > 1e-3 for column in draws.T)
    neighbours = np.column_stack([draws[:-1], draws[1:], uniforms(1, 2, 6, np.arange(19_999), count=5)])
    assert abs(np.corrcoef(neighbours.T) - np.eye(15)).max() < 0.03
    assert np.array_equal(uniforms(0, 2, 7, [19_999, 3], count=5), draws[[19_999, 3]])


@pytest.mark.parametrize("choice", range(28))
def test_each_operation_is_torchvisions(choice):
    theirs, name = v2.RandAugment(), list(OPERATIONS)[choice // 2]
    assert list(OPERATIONS) == list(theirs._AUGMENTATION_SPACE)
    magnitudes, signed = theirs._AUGMENTATION_SPACE[name]
    levels = magnitudes(31, 32, 32)
    magnitude = 0.0 if levels is None else float(levels[9]) * (-1 if signed and choice % 2 else 1)
    for image, result in zip(PHOTOS, apply_operation(PHOTOS, choice, 9), strict=True):
        expected = theirs._apply_image_or_video_transform(image, name, magnitude, theirs.interpolation, theirs._fill)
        difference = abs(np.asarray(result).astype(int) - np.asarray(expected))
        assert difference.max() <= 1 and difference.mean() < 0.05  # torchvision rounds its magnitudes to float32


def test_a_chunk_equals_its_images_one_by_one():
    images, draws = PHOTOS.repeat(50, 1, 1, 1), uniforms(5, np.arange(300), count=DRAWS)
    for image, draw, result in zip(images, draws, augment_chunk(images, draws, TOY), strict=True):
        expected = TF.crop(TF.pad(image, [4]), int(draw[0] * 9), int(draw[1] * 9), 32, 32)
        expected = TF.horizontal_flip(expected) if draw[2] < 0.5 else expected
        for choice in draw[3:]:
            expected = apply_operation(expected, int(choice * 28), 9)
        assert torch.equal(result, expected)


def summaries(images):
    images = images.float()
    left, top = images[..., :8].mean((1, 2, 3)), images[:, :, :8].mean((1, 2, 3))
    return images.mean((1, 2, 3)), images.std((1, 2, 3)), (images == 0).float().mean((1, 2, 3)), left, top


def test_the_toy_pipeline_has_torchvisions_distribution():
    plain = v2.Compose([v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), v2.RandAugment()])
    theirs = torch.stack([plain(PHOTOS[0]) for _ in range(1500)])
    ours = augment_chunk(PHOTOS[:1].repeat(1500, 1, 1, 1), uniforms(0, np.arange(1500), count=DRAWS), TOY)
    assert all(map(alike, summaries(ours), summaries(theirs)))


def test_the_photo_pipeline_has_torchvisions_distribution():
    photo = sample_images(96)["temple"][:, :70]
    plain = v2.Compose([v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.RandAugment(), v2.PILToTensor()])
    theirs = torch.stack([plain(TF.to_pil_image(photo)) for _ in range(1000)])
    split = ArraySplit(photo.expand(1000, -1, -1, -1).numpy(), [0] * 1000)
    feed = Feed(Data(["any"], split, split), LARGE, 32, ([0] * 3, [1 / 255] * 3), torch.device("cpu"))
    ours, _ = next(feed.training(0, 0, 1000, [np.arange(1000)]))
    assert all(map(alike, summaries(ours), summaries(theirs)))


@pytest.mark.parametrize("size", [(375, 500), (30, 600)])
def test_crop_boxes_have_torchvisions_distribution(size):
    plain, image = v2.RandomResizedCrop(224), torch.empty(3, *size)
    theirs = [[plain.get_params(image, plain.scale, plain.ratio)] for _ in range(2000)]
    ours = [crop_box(*size, row) for row in uniforms(0, np.arange(2000), count=22).tolist()]
    assert all(map(alike, np.array(ours).T, np.array(theirs)[:, 0].T))


def test_mixing_labels_match_the_pixels():
    images, labels = torch.arange(5.0).view(5, 1, 1, 1).expand(5, 3, 32, 32), torch.arange(5)
    blended = []
    for step in range(400):
        mixed, partners, own = mix(images, labels, LARGE, seed=0, step=step)
        assert partners.tolist() == [1, 0, 3, 2, 4]
        torch.testing.assert_close(mixed.mean((1, 2, 3)), own * labels + (1 - own) * partners)
        assert torch.equal(mix(images[2:4], labels[2:4], LARGE, 0, step)[0], mixed[2:4])
        blended += [own] * (not set(mixed[0].unique().tolist()) <= {0, 1})
    assert 160 < len(blended) < 240 and stats.kstest(blended, "uniform").pvalue > 1e-3


def test_an_epoch_visits_images_once_or_in_threes():
    first, second = epoch_order(103, 10, 0, 0), epoch_order(103, 10, 0, 1)
    assert len(set(first)) == len(first) == 100 and set(first) != set(second)
    repeated = epoch_order(120, 12, 0, 0, repeats=3)
    assert set(np.unique(repeated, return_counts=True)[1]) == {3}
    assert (repeated[::2] != repeated[1::2]).all(), "no image is mixed with itself"


def test_parts_cover_the_batch_and_keep_pairs_whole():
    random = np.random.default_rng(0)
    for _ in range(300):
        ranks, micro = random.integers(1, 9), 2 * random.integers(1, 20)
        size = random.integers(2 * ranks - 1, 200)
        parts = [part for rank in range(ranks) for part in batch_parts(size, rank, ranks, micro)]
        assert np.concatenate(parts).tolist() == list(range(size))
        assert all(part[0] % 2 == 0 and 0 < len(part) <= micro for part in parts)


def test_one_seed_gives_every_architecture_the_same_batches():
    def seen(**options):
        trainer = trainer_for(tiny_job(dataset="shapes", recipe="toy", **options))
        inputs = []
        trainer.model.patch_embed.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
        list(trainer.steps(6, 8))
        return torch.cat(inputs)

    reference = seen(arch="uvit")
    assert torch.equal(seen(arch="xvit"), reference) and torch.equal(seen(arch="vit", dim=32), reference)
    assert not torch.equal(seen(seed=1), reference)


@pytest.mark.parametrize("recipe", ["toy", "large", "deit"])
def test_pixels_do_not_depend_on_workers_or_on_how_the_batch_is_cut(tmp_path, recipe):
    class_folders(tmp_path / "mine")
    data = open_data("mine", tmp_path)

    def seen(workers, cuts, epoch=1):
        feed = Feed(data, RECIPES[recipe].augmentation, 16, ([0.5] * 3, [0.2] * 3), torch.device("cpu"), workers)
        return torch.cat([images for images, _ in feed.training(0, epoch, 12, np.split(np.arange(24), cuts))])

    assert torch.equal(seen(0, 2), seen(2, [2, 12, 20]))
    assert not torch.equal(seen(0, 2), seen(0, 2, epoch=2))


def test_own_statistics_and_the_evaluation_crop():
    data = bundled("shapes")
    values = pixels(data.train).double() / 255
    mean, std = Feed(data, Augmentation(), 32, None, torch.device("cpu")).statistics
    np.testing.assert_allclose([mean, std], [values.mean((0, 2, 3)), values.std((0, 2, 3))], atol=1e-4)
    feed = Feed(data, LARGE, 224, (mean, std), torch.device("cpu"))
    plain = v2.Compose(
        [v2.Resize(256), v2.CenterCrop(224), v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)]
    )
    torch.testing.assert_close(next(feed.plain(data.test, 3))[0], plain(pixels(data.test)[:3]))


def test_the_same_workers_serve_every_epoch_and_both_splits(tmp_path):
    data = open_data("mine", class_folders(tmp_path / "mine").parent)
    feed, before = Feed(data, LARGE, 16, ([0.5] * 3, [0.2] * 3), torch.device("cpu"), 2), psutil.Process().children()
    workers = set()
    for epoch in range(2):
        for batches in (feed.training(0, epoch, 12, np.split(np.arange(24), 2)), feed.plain(data.test, 4)):
            for _ in batches:
                workers |= {child.pid for child in psutil.Process().children() if child not in before}
    assert len(workers) == 2


def test_augmenting_on_a_device_neither_reads_from_it_nor_blocks_on_a_copy_to_it():
    """A meta tensor has no values to read, so that fails by itself."""
    copies = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if getattr(func, "__name__", "") in ("tensor", "as_tensor", "new_tensor"):
                copies.extend([func] * (func(*args, **(kwargs or {})).is_meta))
            return func(*args, **(kwargs or {}))

    with Watch():
        images = torch.empty(300, 3, 32, 32, dtype=torch.uint8, device="meta")
        result = augment_chunk(images, uniforms(5, np.arange(300), count=DRAWS), TOY)
    assert result.shape == images.shape and not copies
