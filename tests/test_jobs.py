import json
import shlex
import shutil
import tarfile
from dataclasses import asdict, replace

import pytest
import timm
import torch
import torch.nn.functional as F
import tyro
from harness import PHOTOS, ROOT, SAMPLES, class_folders, encoded, picture, put, runner, tiny_job
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from torchvision.transforms.v2 import functional as TF

import uvit
from uvit import cli, pretrain
from uvit.data.catalogue import open_data
from uvit.errors import UvitError
from uvit.jobs.records import Results, read_record
from uvit.paper.budgets import BUDGETS, LAPTOP_RATE, SEARCH_RATES
from uvit.paper.experiments import PUBLIC_VIT, Selection, best_rates, entries, is_published, jobs
from uvit.paper.launch import FLAG_STYLE, Launch
from uvit.paper.options import PretrainOptions, SegmentOptions, TransferOptions

COMMITTED = Results(ROOT / "results")
SCRIPTS = {"pretrain": PretrainOptions, "transfer": TransferOptions, "segment": SegmentOptions}


def test_ids_stay_where_they_are():
    asked = [
        PretrainOptions(dataset="cifar10"),
        PretrainOptions(budget="paper", scale="base"),
        PretrainOptions(budget="laptop", arch="vit", lr=5e-4, holdout=0.1),
        TransferOptions(budget="paper", dataset="stl10"),
        SegmentOptions(dataset="voc", weights=PUBLIC_VIT),
    ]
    assert [options.job().id for options in asked] == [
        "train-uvit-6x4x128-cifar10-s0-c963d81fc4",
        "train-uvit-12x16x1280-imagenet1k-s0-1148f63daf",
        "train-vit-6x4x48-cifar100-s0-57c885fae7",
        "probe-uvit-12x8x640-imagenet1k-stl10-s0-a5830800a6",
        "masks-google-vit-base-patch16-224-voc-s0-7c5c943858",
    ]


def test_a_setting_makes_another_job_and_a_preset_does_not():
    changes = [{}, {"seed": 1}, {"lr": 1e-3}, {"epochs": 3}, {"batch_size": 32}, {"arch": "xvit"}, {"dropout": 0.2}]
    assert len({tiny_job(**change).id for change in changes}) == len(changes)
    spelt_out = PretrainOptions(arch="uvit", depth=6, heads=4, dim=128, dataset="cifar10", recipe="toy", epochs=100)
    assert spelt_out.job().id == PretrainOptions(budget="paper", dataset="cifar10").job().id
    assert is_published(replace(spelt_out, seed=7).job(), COMMITTED)
    assert not is_published(replace(spelt_out, epochs=2).job(), COMMITTED)


def test_the_papers_table5_run():
    job = PretrainOptions(budget="paper", arch="uvit", scale="base", dataset="imagenet1k").job()
    model, recipe = job.model, job.recipe
    assert (model.shape, model.img_size, model.patch_size, model.pre_logits) == ("12x16x1280", 224, 16, False)
    assert (recipe.epochs, recipe.batch_size, recipe.lr, recipe.weight_decay) == (300, 4096, 3e-3, 0.3)
    doubled = PretrainOptions(budget="paper", scale="large", dataset="inat2021").job().recipe
    assert (doubled.batch_size, doubled.lr) == (8192, 6e-3)


@pytest.mark.parametrize("budget", BUDGETS)
def test_each_printed_command_asks_for_its_own_job(capsys, budget):
    cli.plan(cli.Choice(budget=budget, seeds=(0,)), commands=True)
    listed = jobs((), Selection(BUDGETS[budget], Launch().results(), seeds=(0,)))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(listed)
    for line, job in list(zip(lines, listed, strict=True))[::3]:
        words = shlex.split(line)
        if words[0] == "uvit":
            assert list(tyro.cli(cli.Choice, args=words[2:], config=FLAG_STYLE).jobs(COMMITTED)) == [job]
        else:
            options = SCRIPTS[job.command[0]]
            assert tyro.cli(options, args=words[words.index("--budget") :], config=FLAG_STYLE).job() == job


def test_a_plan_gives_a_cost_only_when_it_has_one(capsys):
    def summary(experiment, budget, **folders):
        cli.plan(cli.Choice((experiment,), budget), **folders)
        return capsys.readouterr().out.splitlines()[-1]

    assert summary("table2", "laptop", results_dir=COMMITTED.root) == "0 of 12 jobs to run."
    assert summary("layers", "paper") == "2 of 2 jobs to run."
    assert summary("table2", "paper").endswith("e+16 FLOPs on the official data.")


def test_recorded_is_not_the_same_as_here(tmp_path):
    root, run, job = class_folders(tmp_path / "data/mine"), runner(), tiny_job(**PHOTOS)
    first = run.run(job)
    assert run.run(job) == first and str(tmp_path) not in json.dumps(asdict(first))
    repeat = run.run(job, rerun=True)
    assert repeat.name == f"{first.name}.2" and repeat.metrics == first.metrics
    shutil.rmtree(tmp_path / "results/checkpoints")
    assert run.run(job) == first and run.weights(job).is_file()  # trained again, since the weights are asked for
    put(root / "train/red/new.png", encoded(picture(9)))
    assert run.run(job).data["fingerprint"] != first.data["fingerprint"]
    shutil.rmtree(root)
    assert run.run(job) == first and len(run.results.records(job)) == 4


def test_a_dry_run_writes_nothing(tmp_path, capsys):
    class_folders(tmp_path / "data/mine")
    pretrain.main(PretrainOptions(depth=1, **PHOTOS), Launch(micro_batch=4), dry_run=True)
    output = capsys.readouterr().out
    assert all(part in output for part in ("3 classes, 24 training and 7", "2 accumulations", "images a second"))
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize("options", [{"dataset": "shapes"}, {"scale": "small", "arch": "vit", **PHOTOS}])
def test_a_runs_folder_loads_through_timm(tmp_path, options):
    class_folders(tmp_path / "data/mine")
    run, job = runner(), tiny_job(**options)
    path, images = run.weights(job), torch.randn(2, 3, job.model.img_size, job.model.img_size)
    theirs = timm.create_model(f"local-dir:{path.parent}", pretrained=True).eval()
    assert torch.equal(theirs(images), uvit.load_model(path)(images))
    assert theirs.pretrained_cfg["label_names"] == open_data(job.dataset, tmp_path / "data").classes


def test_a_record_and_weights_of_format_1_open_whole(tmp_path):
    results = Results(SAMPLES / "results-v1")
    (record,), (path,) = results.records(tiny_job()), results.paths("*")
    assert json.loads(path.read_text()).items() <= asdict(record).items()
    assert uvit.load_model(results.weights(record)).pretrained_cfg["label_names"] == list("0123456789")
    newer = put(tmp_path / "newer.json", path.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(UvitError, match="newer uvit"):
        read_record(newer)


@pytest.fixture
def backbone(tmp_path):
    return str(runner(tmp_path / "backbone").weights(tiny_job(dataset="shapes", scale="base", dim=48)))


def test_a_probe_scores_like_logistic_regression(backbone):
    options = TransferOptions(dataset="digits", weights=backbone, epochs=150, rates=(1e-5, 0.3))
    record, model, data = runner().run(options.job()), uvit.load_model(backbone), open_data("digits", None)
    mean, std = (torch.tensor(model.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    with torch.no_grad():
        enlarged = (F.interpolate(s.pixels / 255, 32, mode="bilinear") for s in (data.train, data.test))
        train, test = (model.forward_features((images - mean) / std)[:, 0] for images in enlarged)
    with threadpool_limits(1):
        fitted = make_pipeline(StandardScaler(), LogisticRegression(C=10, solver="newton-cholesky"))
        oracle = fitted.fit(train, data.train.labels).score(test, data.test.labels)
    assert record.metrics["top1"] == pytest.approx(100 * oracle, abs=5)
    assert (record.metrics["lr"], record.metrics["lr_at_edge"]) == (0.3, True)


@pytest.mark.parametrize("method", ["probe", "finetune"])
def test_the_search_never_sees_the_test_set(tmp_path, backbone, method):
    root = class_folders(tmp_path / "data/mine", train=60, test=6)
    options = {"budget": "demo", "dataset": "mine", "epochs": 2, "batch_size": 8, "img_size": 48}
    job = TransferOptions(method=method, weights=backbone, **options).job()
    first = runner().run(job)
    for old, new in (("red", "swap"), ("blue", "red"), ("swap", "blue")):
        (root / "val" / old).rename(root / "val" / new)
    second = runner().run(job)
    assert first.details["search"] == second.details["search"] and first.metrics["top1"] > second.metrics["top1"]


def test_a_backbone_loads_strictly(tmp_path, backbone):
    tensors = load_file(backbone)
    del tensors["norm.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(backbone.replace("model.safetensors", "config.json"), tmp_path)
    with pytest.raises(UvitError, match=r"norm\.bias"):
        uvit.load_model(tmp_path)


def test_the_laptop_rate_is_the_best_on_held_out_data():
    chosen = Selection(BUDGETS["laptop"], COMMITTED)
    scores = {
        (entry.model, entry.job.recipe.lr): COMMITTED.records(entry.job)[0].metrics["top1"]
        for entry in entries("rates", chosen)
    }
    assert max(SEARCH_RATES, key=lambda rate: scores["ViT", rate] + scores["uViT", rate]) == LAPTOP_RATE
    for model in ("ViT", "uViT"):
        assert scores[model, best_rates(chosen)[model]] == max(scores[model, rate] for rate in SEARCH_RATES)


def test_committed_records_belong_to_an_experiment_and_name_their_code():
    chosen = [Selection(BUDGETS[name], COMMITTED, seeds=tuple(COMMITTED.seeds())) for name in ("laptop", "paper")]
    planned = {job.id: job.description() for selection in chosen for job in jobs((), selection)}
    records = [read_record(path) for path in (COMMITTED.root / "records").glob("*.json")]
    assert records and all(record.job == planned[record.id] and record.run["commit"] for record in records)


@pytest.mark.real_data
@pytest.mark.parametrize("path", sorted(COMMITTED.root.glob("weights/*.safetensors")), ids=lambda path: path.stem)
def test_committed_weights_score_as_their_records_say(real_data, path):
    """With torchvision's preprocessing and a plain forward pass, not the code that wrote the record."""
    record, model = read_record(COMMITTED.root / f"records/{path.stem}.json"), uvit.load_model(path)
    data, config, side = open_data(record.job["dataset"], real_data), model.pretrained_cfg, model.patch_embed.img_size
    assert data.fingerprint == record.data["fingerprint"]
    pixels = torch.stack([TF.resize(data.test.image(index), side) for index in range(len(data.test))])
    with torch.no_grad():
        batches = (TF.normalize(part / 255, config["mean"], config["std"]) for part in pixels.split(50))
        features = torch.cat([model.forward_features(batch)[:, 0] for batch in batches])
        logits = model.head(features)
    correct = int((logits.argmax(1) == data.test.labels).sum())
    assert correct == pytest.approx(record.metrics["top1"] / 100 * len(pixels), abs=1.5)  # a near tie may flip
    assert float(F.cross_entropy(logits, data.test.labels)) == pytest.approx(record.metrics["loss"], abs=1e-3)
    assert uvit.normalized_rank(features) == pytest.approx(record.metrics["rank_pre_head"])


@pytest.mark.hub
@pytest.mark.real_data
def test_the_public_vit_on_voc(tmp_path, real_data):
    with tarfile.open(real_data / "voc2012_val_sample.tar") as archive:
        archive.extractall(tmp_path / "data", filter="data")
    found = runner().run(SegmentOptions(dataset="voc", weights=PUBLIC_VIT).job()).metrics
    assert found == pytest.approx({"pixel_acc": 0.6458, "miou": 0.4106, "map": 0.7947, "evaluated": 27}, abs=0.003)
    found = runner().run(SegmentOptions(dataset="voc", baseline="background").job()).metrics
    assert (found["pixel_acc"], found["miou"]) == pytest.approx((0.7282, 0.3641), abs=0.001)
