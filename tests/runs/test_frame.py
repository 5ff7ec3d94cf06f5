from dataclasses import replace
from pathlib import Path

import pytest
from harness import ROOT, examples, execute, tiny_job

import uvit
from uvit.models.architectures import ARCHITECTURES
from uvit.models.spec import ModelSpec, count_macs
from uvit.runs import frame
from uvit.runs.records import Results

OF_THE_RUN = ["id", "name", "group", "status", "failed", "copy", "parameters", "flops", *frame.METRICS]
# What `uvit.records()` had at 870420d.
RELEASED = """id name kind status failed arch qk_norm optimizer dataset copy pretrained_on seed budget precision
hardware commit finished depth heads dim mlp_ratio lr epochs holdout parameters top1 loss rank_pre_head rank_post_head
pixel_acc miou map seconds"""


@pytest.fixture(scope="module")
def committed():
    return uvit.records(ROOT / "results")


def test_the_released_columns_are_there_even_with_no_records():
    assert {*RELEASED.split(), "weight_decay", "dropout", "batch_size", "img_size", "flops"} <= set(uvit.records())


def test_no_two_jobs_look_the_same(committed):
    settings = committed.drop_duplicates("id").drop(columns=[*OF_THE_RUN, *frame.PROVENANCE])
    assert not settings.duplicated().any()


def test_a_setting_reaches_its_column_and_only_the_seed_keeps_the_group():
    job = tiny_job()
    for each in (job, job.with_seed(1), replace(job, recipe=replace(job.recipe, weight_decay=0.123))):
        execute(each)
    groups = uvit.records().groupby("weight_decay").group
    assert groups.nunique().to_dict() == {job.recipe.weight_decay: 1, 0.123: 1} and groups.first().is_unique


def test_flops_are_those_that_torch_counts(committed):
    ours = committed[(committed.kind == "train") & committed.arch.isin(ARCHITECTURES)]
    kinds = ours.drop_duplicates(["arch", "mlp_ratio", "pre_logits", "context", "img_size"])
    for run in kinds.itertuples():
        (record, *_) = Results(ROOT / "results").records(run.id)
        assert run.flops == 2 * count_macs(ModelSpec(**record.job["model"]), record.data["classes"]), run.id
    assert len(kinds) > 8


def test_each_record_is_read_once(monkeypatch):
    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    assert len(uvit.records(ROOT / "results")) == len(read) == len(set(read))


def test_the_manuals_example_averages_only_over_seeds(monkeypatch):
    monkeypatch.setenv("UVIT_RESULTS_DIR", str(ROOT / "results"))
    exec(examples("docs/records.md", "python")[0], names := {})
    middle = names["means"].xs(("vit", 48, 20, 0.008), level=["arch", "dim", "epochs", "lr"]).query("count == 3")
    assert middle["mean"].round(2).droplevel(["copy", "group"]).to_dict() == {"adamw": 30.26, "muon": 35.92}
