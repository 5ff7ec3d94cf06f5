import json
import shutil
from dataclasses import asdict, replace

import pytest
import torch
from harness import (
    PHOTOS,
    ROOT,
    SAMPLES,
    as_of_long_ago,
    class_folders,
    encoded,
    execute,
    picture,
    put,
    tiny_job,
    weights,
)
from safetensors.torch import load_file

import uvit
from uvit.runs.job import Job
from uvit.runs.records import Record, Results, read_record
from uvit.runs.workspace import Workspace
from uvit.system.errors import UvitError


def test_records_as_a_data_frame():
    assert uvit.records().empty
    record = execute(tiny_job(lr=1e-3, seed=3))
    execute(Job(kind="histograms", parent=tiny_job(lr=1e-3, seed=3), seed=3))
    child, run = uvit.records().itertuples()
    assert (run.arch, run.dataset, run.seed, run.lr, run.epochs, run.top1) == (
        "uvit",
        "digits",
        3,
        1e-3,
        2,
        record.metrics["top1"],
    )
    assert run.parameters == child.parameters == sum(each.numel() for each in tiny_job().model.build(10).parameters())
    assert len(uvit.records(ROOT / "results")) == len(Results(ROOT / "results").paths())


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: "{",
        lambda record: [],
        lambda record: record | {"metrics": {"top1": "high"}},
        lambda record: record | {"metrics": {}},
        lambda record: record | {"run": {}},
        lambda record: record | {"data": None},
        lambda record: record | {"history": [1]},
        lambda record: record | {"job": record["job"] | {"dataset": "shapes"}},
    ],
)
def test_a_malformed_record_is_named_and_fails_no_other_job(tmp_path, damage):
    (source,) = SAMPLES.glob("results-v1/records/*")
    path = put(tmp_path / "results/local" / source.name, json.dumps(damage(json.loads(source.read_text()))))
    for use in (lambda: execute(tiny_job()), uvit.records):
        with pytest.raises(UvitError, match=f"{path.name} is not a whole record"):
            use()
    assert execute(tiny_job(epochs=1)).status == "done"


def test_a_record_under_another_jobs_name_is_refused(tmp_path):
    (source,) = SAMPLES.glob("results-v1/records/*")
    put(tmp_path / f"results/records/{tiny_job(arch='xvit').id}.fd7d082b.json", source.read_bytes())
    with pytest.raises(UvitError, match="misnamed"):
        execute(tiny_job(arch="xvit"))


def test_a_record_and_weights_of_format_1_open_whole(tmp_path):
    shutil.copytree(SAMPLES / "results-v1", tmp_path / "results")
    record, results = execute(tiny_job()), Workspace().results
    (path,) = results.paths()
    assert json.loads(path.read_text()) == asdict(record)
    assert uvit.load_model(results.checked_weights(record)).pretrained_cfg["label_names"] == list("0123456789")
    shutil.copy(results.weights(execute(tiny_job(arch="vit", epochs=1))), results.weights(record))
    with pytest.raises(UvitError, match="is not the file that"):
        results.checked_weights(record)
    put(path, path.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(UvitError, match="newer uvit"):
        read_record(path)


@pytest.mark.parametrize("stored", ["checkpoint", "record"])
def test_a_run_of_format_1_resumes_and_repeats_as_it_began(tmp_path, stored):
    if stored == "checkpoint":
        shutil.copytree(SAMPLES / "checkpoint-v1", Workspace().results.work_folder(tiny_job()))
    else:
        shutil.copytree(SAMPLES / "results-v1", tmp_path / "results")
    record, (sample,) = execute(tiny_job(), rerun=True), SAMPLES.glob("results-v1/weights/*")
    assert [launch["first_step"] for launch in record.run["launches"]] == ([0, 30] if stored == "checkpoint" else [0])
    for name, theirs in load_file(sample).items():
        if "qkv.bias" not in name:  # the key bias has no gradient but rounding, which Adam magnifies
            torch.testing.assert_close(weights(tmp_path / "results")[name], theirs, atol=1e-3, rtol=0, msg=name)


def test_a_folders_record_of_format_1_counts_until_a_file_changes(tmp_path):
    root = as_of_long_ago(class_folders(tmp_path / "data/mine", kind="bmp"))
    shutil.copytree(SAMPLES / "folders-v1", tmp_path / "results")
    old, new = execute(tiny_job(**PHOTOS)), execute(tiny_job(**PHOTOS, arch="xvit"))
    assert old.format_version == 1 and old.is_on(*new.copies)
    put(root / "val/red/2.bmp", encoded(picture(9), "BMP"))
    assert execute(tiny_job(**PHOTOS)).format_version == 2


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_record_weights_and_a_checkpoint_of_format_2_open_whole(tmp_path, optimizer):
    job = tiny_job(optimizer=optimizer, dropout=0.1)
    released = Results(SAMPLES / "results-v2")
    shutil.copytree(released.root, tmp_path / "old")
    record, (path,) = execute(job, tmp_path / "old"), released.paths(job.id)
    assert json.loads(path.read_text()) == asdict(record)

    shutil.copytree(SAMPLES / "checkpoint-v2" / optimizer, Workspace().results.work_folder(job))
    resumed = execute(job)
    assert [launch["first_step"] for launch in resumed.run["launches"]] == [0, 30]
    for name, theirs in uvit.load_model(released.checked_weights(record)).state_dict().items():
        if "qkv.bias" not in name:
            torch.testing.assert_close(weights(tmp_path / "results")[name], theirs, atol=1e-3, rtol=0, msg=name)


@pytest.mark.parametrize(
    ("classes", "top1", "losses", "failed"),
    [
        (2, 100, [0.7, 0.4, 0.1, 0.3, 0.3, 0.2, 0.3, 0.2, 0.2], False),
        (2, 95, [0.69, 0.70, 0.69], False),
        (100, 35, [4.2, 3.6, 3.9, 3.5, 2.9, 2.6], False),
        (100, 8, [4.2, 4.0, 4.3, 4.2, 4.1, 3.9], True),
        (2, 52, [0.69, 0.70, 0.69], True),
    ],
    ids=["noisy but right", "right from the start", "recovered", "stalled", "flat"],
)
def test_only_a_run_that_did_not_learn_is_marked_as_failed(classes, top1, losses, failed):
    history = [{"loss": loss} for loss in losses]
    record = Record(id="", name="", job={"kind": "train"}, data={"classes": classes}, metrics={"top1": top1})
    assert replace(record, history=history).failed == failed
