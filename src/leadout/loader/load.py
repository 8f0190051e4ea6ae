"""A start, from the options to a running engine. No weight is downloaded before the plan fits."""

import logging
from dataclasses import replace

from leadout.backends.device_memory import device_memory
from leadout.backends.mlx.device import mlx_memory, release_memory
from leadout.backends.select import create_backend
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
from leadout.loader.apple import asked_plan, wants_mlx
from leadout.loader.assembly import Tapped, assemble
from leadout.loader.binding import Progress
from leadout.loader.disk_cache import open_folder
from leadout.loader.nvidia import fit_within_pinnable, require_kernels
from leadout.loader.plan import Plan
from leadout.loader.ranks import identity, rank_backend, start_ranks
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
    if tapped and options.backend == "mlx":
        raise OptionError("the mlx back end cannot record a model's features; use --backend cpu")
    if wants_mlx(options) and not tapped:
        files = files or resolve(options)
        if engine := _load_on_mlx(options, progress, files):
            return engine
        options = replace(options, backend="cpu")
    backend = rank_backend(options, 0)
    files = files or resolve(options)
    if backend.device.type == "cuda" and options.backend != "reference":
        require_kernels(files)
    if options.w4a4 and not any(matrix.input_scale for matrix, _ in matrices(files.layout)):
        raise OptionError(
            "--activation-precision nvfp4 needs NVFP4 weights with input scales, and this "
            "checkpoint has none; `leadout quantize` can calibrate them"
        )
    log.info("Running on the %s", backend.description)
    folder = open_folder(options)
    memory = device_memory(backend.device, options.local_ranks)
    asked = asked_plan(options, files, memory)
    if options.tensor_parallel_size == 1:
        return assemble(_downloaded(asked), backend, folder, progress, tapped, None)

    team = Team(options, start_ranks)
    try:
        memory = team.least_memory(asked.memory, identity(options, backend, files))
        plan = _downloaded(replace(asked, memory=memory))
        return TeamEngine(assemble(plan, backend, folder, progress, tapped, team), team)
    except BaseException as error:
        team.close(error)
        raise


def _load_on_mlx(
    options: EngineOptions, progress: Progress | None, files: ModelFiles
) -> Engine | None:
    """`None` where the CPU has to take over, which has then been said."""
    if not (asked := asked_plan(options, files, mlx_memory())).is_on_mlx:
        return None

    def start() -> Engine:
        backend = create_backend("mlx", options.threads, enforce_eager=options.enforce_eager)
        log.info("Running on the %s", backend.description)
        folder = open_folder(options)
        return assemble(_downloaded(asked), backend, folder, progress, None, None)

    try:
        return start()
    except SelfCheckError as error:
        log.warning("Falling back to the CPU, since %s. Please report it.", str(error))
    release_memory()  # now that the error no longer holds what was bound
    return None


def _downloaded(asked: Plan) -> Plan:
    """The drafter comes first: if it cannot be had, its memory goes to the rest."""
    plan = _fitted(asked)
    if drafter := plan.drafter:
        try:
            drafter.source.fetch_weights()
        except CheckpointError as error:
            if not drafter_is_optional(asked.options.speculative):
                raise
            log.warning("Going on with copy drafting alone. The model's drafter failed: %s.", error)
            plan = _fitted(replace(asked, files=replace(asked.files, drafter=None)))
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


def _fitted(asked: Plan) -> Plan:
    if problem := obstacle(plan := fit_within_pinnable(asked)):
        raise OptionError(problem)
    return plan
