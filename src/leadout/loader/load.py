"""A start, from the options to a running engine. No weight is downloaded before the plan fits."""

import logging
from dataclasses import replace

from leadout.backends.interface import Backend
from leadout.backends.select import offers
from leadout.config.engine import EngineOptions
from leadout.distributed.leader import Team, TeamEngine
from leadout.engine.interface import Engine
from leadout.errors import (
    GPU_MEMORY_REMEDY,
    CheckpointError,
    LeadoutError,
    OptionError,
    SelfCheckError,
    is_out_of_gpu_memory,
)
from leadout.loader.announce import announce
from leadout.loader.assembly import Tapped, assemble
from leadout.loader.binding import Progress
from leadout.loader.choice import accepts, fit_here
from leadout.loader.disk_cache import open_folder
from leadout.loader.machine import Machine, measure
from leadout.loader.plan import Plan
from leadout.loader.ranks import identity, start_ranks
from leadout.loader.refusal import obstacle
from leadout.loader.resolve import ModelFiles, drafter_is_optional, resolve
from leadout.models.precision import matrices
from leadout.speculation.fingerprint import mismatch

log = logging.getLogger(__name__)


def load_engine(
    options: EngineOptions,
    progress: Progress | None = None,
    tapped: Tapped | None = None,
    files: ModelFiles | None = None,
) -> Engine:
    """A caller that has resolved the options passes the `files`, so that both see one commit."""
    try:
        return _load(options, progress, tapped, files)
    except RuntimeError as error:
        if is_out_of_gpu_memory(error):
            raise LeadoutError(GPU_MEMORY_REMEDY) from error
        raise


def _load(
    options: EngineOptions,
    progress: Progress | None,
    tapped: Tapped | None,
    files: ModelFiles | None,
) -> Engine:
    if options.node_rank:
        raise OptionError("only machine 0 takes requests; start the others with `leadout serve`")
    files = files or resolve(options)
    for device, open_backend in offers(options):
        machine = measure(device, files)
        if not accepts(options, files, machine, records_features=bool(tapped)):
            continue
        chosen = replace(options, backend=device.name)
        try:
            return _start(chosen, files, machine, open_backend(), progress, tapped)
        except SelfCheckError as error:
            if not device.cpu_stands_in:
                raise
            log.warning("Falling back to the CPU, since %s. Please report it.", str(error))
    raise AssertionError("the last back end on offer starts or raises")


def _start(
    options: EngineOptions,
    files: ModelFiles,
    machine: Machine,
    backend: Backend,
    progress: Progress | None,
    tapped: Tapped | None,
) -> Engine:
    if options.w4a4 and not any(matrix.input_scale for matrix, _ in matrices(files.layout)):
        raise OptionError(
            "--activation-precision nvfp4 needs NVFP4 weights with input scales, and this "
            "checkpoint has none; `leadout quantize` can calibrate them"
        )
    log.info("Running on the %s", backend.description)
    folder = open_folder(options)
    if options.tensor_parallel_size == 1:
        plan = _downloaded(options, files, machine)
        return assemble(plan, backend, folder, progress, tapped, None)

    team = Team(options, start_ranks)
    try:
        memory = team.least_memory(machine.memory, identity(options, backend, files))
        plan = _downloaded(options, files, machine.with_memory(memory))
        return TeamEngine(assemble(plan, backend, folder, progress, tapped, team), team)
    except BaseException as error:
        team.close(error)
        raise


def _downloaded(options: EngineOptions, files: ModelFiles, machine: Machine) -> Plan:
    """The drafter comes first: if it cannot be had, its memory goes to the rest."""
    plan = _fitted(options, files, machine)
    if plan.drafter and files.other_source:
        try:
            files.other_source.fetch_weights()
        except CheckpointError as error:
            if not drafter_is_optional(options.speculative):
                raise
            log.warning(
                "Going on with ngram drafting alone. The model's drafter failed: %s.", error
            )
            plan = _fitted(options, replace(files, drafter=None), machine)
    announce(plan)
    plan.files.source.fetch_weights()
    drafter = plan.drafter
    if drafter and (how := mismatch(drafter.source.config().values, plan.files.layout)):
        log.warning(
            "%s was trained for other weights: %s. `leadout train-drafter --from` adapts it.",
            drafter.source,
            how,
        )
    return plan


def _fitted(options: EngineOptions, files: ModelFiles, machine: Machine) -> Plan:
    if problem := obstacle(plan := fit_here(options, files, machine)):
        raise OptionError(problem)
    return plan
