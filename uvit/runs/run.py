"""Running one job: find its record on the data that is here, or do the work and write one."""

import itertools
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout

from uvit.models.architectures import require_vision_transformer
from uvit.models.spec import ModelSpec
from uvit.models.weights import find_file, load_model
from uvit.runs import format1
from uvit.runs.analyse import analyse
from uvit.runs.job import External, Job, describe, joined
from uvit.runs.records import Facts, Record
from uvit.runs.train import pretrain
from uvit.runs.transfer import transfer
from uvit.runs.workspace import Workspace
from uvit.system.errors import MissingData, OutOfTime, UvitError, require
from uvit.system.paths import shown
from uvit.system.storage import file_hash, locked, timestamp
from uvit.training.checkpoints import Checkpoints
from uvit.training.machine import Machine

# The decoding workers of a killed run hold its lock for up to five seconds more.
LOCK_SECONDS = 7


def run(
    job: Job,
    workspace: Workspace,
    machine: Machine,
    rerun: bool = False,
    need_weights: bool = False,
    wait: bool = False,
) -> Record:
    """If another launch is running the job, that is an error, unless this one should `wait` for its record."""
    results = workspace.results
    data = workspace.open(job)
    # The weights behind a hub name may change.
    external = file_hash(find_file(job.parent.source)) if isinstance(job.parent, External) else None

    def recorded() -> list[Record]:
        same = [
            each for each in workspace.records(job) if external in (None, (each.parent or {}).get("weights_sha256"))
        ]
        return [each for each in same if not need_weights or each.status != "done" or results.weights(each)]

    if not rerun and (known := recorded()):
        return known[0]
    model, parent, pretraining = _parent(job, external, workspace, machine)
    with _lock(job, results.root, machine, wait):
        # Another launch may have finished the job while this one waited for the lock.
        if machine.from_main(rerun or not recorded()):
            if need_weights and workspace.records(job):
                machine.say(f"{job.id}: its weights are needed and are not here, so it is trained again")
            _work(job, data, model, parent, pretraining, workspace, machine)
    machine.accelerator.wait_for_everyone()
    require(recorded(), f"The record of {job.id} is not in {results.root}; all processes must share that folder")
    return recorded()[-1]


def trained(job: Job, workspace: Workspace, machine: Machine) -> Record:
    """A record of the training `job` that has its weights. Without the data, one made on any copy will do."""
    try:
        return run(job, workspace, machine, need_weights=True, wait=True)
    except MissingData:
        if known := workspace.results.with_weights(job.id):
            return known[-1]
        raise


def _parent(
    job: Job, external_hash: str | None, workspace: Workspace, machine: Machine
) -> tuple[Any, dict[str, Any] | None, Facts | None]:
    """The model that a job looks at or builds on, which weights those are, and the data that they learnt from."""
    match job.parent:
        case Job(model=ModelSpec() as spec) as parent:
            record = trained(parent, workspace, machine)
            path = workspace.results.checked_weights(record)
            origin = {"id": parent.id, "name": record.name, "weights_sha256": file_hash(path)}
            return load_model(path, spec.arch), origin, workspace.pretraining(job) or record.data
        case External(identity, source, arch):
            model = load_model(source, arch)
            require_vision_transformer(model)
            return model, {"id": identity, "weights_sha256": external_hash}, None
        case ModelSpec() as spec:
            torch.manual_seed(job.seed)
            return spec.build(num_classes=0).eval(), None, None
    return job.parent, None, None


@contextmanager
def _lock(job: Job, root: Path, machine: Machine, wait: bool) -> Iterator[None]:
    path = root / "checkpoints/locks" / f"{job.id}.lock"
    with ExitStack() as stack:
        for attempt in itertools.count():
            if _acquire(path, stack, machine):
                break
            require(wait, f"{job.id} is already running in another launch, which holds {path}")
            if machine.from_main(machine.runtime.is_out_of_time()):
                raise OutOfTime(f"{job.id}: another launch is still running it. The same command goes on.")
            if attempt == 0:
                machine.say(f"{job.id}: waiting for another launch that is running it")
        yield


def _acquire(path: Path, stack: ExitStack, machine: Machine) -> bool:
    """The main process takes the lock, and every rank learns whether it could."""
    problem = ""
    is_taken = False
    try:
        if machine.is_main:
            stack.enter_context(locked(path, LOCK_SECONDS))
    except Timeout:
        is_taken = True
    except UvitError as error:
        problem = str(error)
    require(not machine.from_main(bool(problem)), problem or f"The main process could not lock {path}")
    return not machine.from_main(is_taken)


def _flops_of_a_step(spec: ModelSpec, batch: int) -> float:
    """Roughly: 6 for each weight and token, and a layer's weights lie between uViT's 4 D² and ViT's 12 D²."""
    return 6 * 8 * spec.embed_dim**2 * spec.depth * spec.tokens * batch


def _work(
    job: Job, data: Any, model: Any, parent: Any, pretraining: Facts | None, workspace: Workspace, machine: Machine
) -> None:
    results = workspace.results
    started = time.monotonic()
    own: Facts = data.facts if data else {"fingerprint": "" if pretraining else "0" * 64, "official": True}
    if former := format1.begun_fingerprint(own, pretraining, results.work_folder(job), workspace.find(job)):
        data = data.as_stored
        own = data.facts | {"order": "stored"}
    if job.model and job.holdout:
        data = data.held_out(job.holdout)
        own |= data.facts
    if pretraining:
        both = joined(own["fingerprint"], pretraining["fingerprint"])
        own = own | {"own_fingerprint": own["fingerprint"], "fingerprint": both, "pretraining": pretraining}
    name = results.free_name(job, own["fingerprint"])
    folder = results.work_folder(job)
    inputs = former or joined(own["fingerprint"], *([parent["weights_sha256"]] if parent else []))
    checkpoints = Checkpoints(folder, inputs, results.root / "checkpoints/logs", machine.runtime.checkpoint_seconds)

    if job.spec:  # someone else's model may be of any size, and keeps every thread
        machine.set_threads(_flops_of_a_step(job.spec, job.recipe.batch_size if job.recipe else 64))
    if job.model:
        found = pretrain(job, data, machine, checkpoints, results.run_folder(name))
    elif job.recipe:
        found = transfer(job, model, data, machine, checkpoints, results.run_folder(name))
    else:
        found = analyse(job, model, data, machine)

    if machine.is_main:
        record = Record(id=job.id, name=name, job=describe(job), data=own, parent=parent, **found)
        timing = {"seconds": round(time.monotonic() - started, 1), "finished": timestamp(time.time())}
        record.run = {"budget": job.budget, **machine.provenance(), "precision": "fp32", **timing, **record.run}
        if getattr(data, "corrupt", None) is not None:
            record.details["corrupt_images"] = list(data.corrupt)
        results.write(record, job.published)
        if record.status == "done":
            shutil.rmtree(folder, ignore_errors=True)
        elif folder.exists():
            machine.say(f"{job.id} diverged. Its last good checkpoint is in {shown(results.run_folder(name))}")
            folder.rename(results.run_folder(name))
