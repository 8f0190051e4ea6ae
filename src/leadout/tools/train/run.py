"""One run of `train-drafter`, from the prompts to the finished folder."""

import hashlib
import logging
import random
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from leadout.backends.cuda.requirements import gpu_fault
from leadout.backends.device_memory import release_gpu_memory
from leadout.chat.prompt import ChatFormat
from leadout.chat.template import ChatTemplate
from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.files import read_json
from leadout.checkpoints.locate import locate
from leadout.checkpoints.safetensors.checkpoint import SafetensorsCheckpoint
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.errors import LeadoutError, OptionError
from leadout.loader.binding import Progress
from leadout.loader.load import load_engine
from leadout.loader.resolve import ModelFiles, resolve
from leadout.models.describe import describe_drafter, drafter_config
from leadout.models.layout import DFlashLayout, ModelLayout
from leadout.models.precision import matrices
from leadout.speculation.fingerprint import FINGERPRINT_KEY, fingerprint
from leadout.tools.convert.destination import RECORD, RECORD_VERSION, Destination, File
from leadout.tools.convert.origin import identify
from leadout.tools.train.generation import PromptSchedule, generate
from leadout.tools.train.initialization import DrafterShape, as_dflash2, new_drafter
from leadout.tools.train.prompts import PromptFile
from leadout.tools.train.recording import Recorder, RunningRequests
from leadout.tools.train.statistics import reply_statistics
from leadout.tools.train.student import Student
from leadout.tools.train.timing import speed_up
from leadout.tools.train.trainer import Trainer
from leadout.tools.train.verdict import is_too_weak
from leadout.tools.train.workspace import Workspace, tensor_file

log = logging.getLogger(__name__)

# On a CPU, training on a token costs more than writing it, and a token is worth several passes.
_GENERATION_SHARE = 0.3
# The end of the time, for the last measurement and for writing, and of that for the speed-up.
_CLOSING_SHARE, _TIMING_SHARE = 0.02, 0.01
_LEAST_TRAINING_SHARE = 0.25
_CPU_VOCABULARY = 8192
_SPARE_BYTES = 2**30


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """`None` leaves a value to the trainer."""

    minutes: float
    max_tokens: int = 256
    # That of `start`, or else DFlash2.
    architecture: Literal["dflash", "dflash2"] | None = None
    start: str | None = None
    start_revision: str | None = None
    layers: int | None = None
    block_size: int | None = None
    draft_vocab_size: int | None = None


class _Stopwatch:
    """The seconds of a run, those before a kill included."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._zero = clock, clock()

    def __call__(self) -> float:
        return self._clock() - self._zero

    def resume_at(self, seconds: float) -> None:
        self._zero -= seconds


def train_drafter(
    options: EngineOptions,
    prompts: PromptFile,
    folder: Path,
    settings: TrainingSettings,
    progress: Progress | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> dict[str, Any]:
    """Returns the provenance record, which is also written to `folder`."""
    plain = SpeculativeConfig(method="none")
    options = replace(options, speculative=plain, enable_prefix_caching=False)
    files = resolve(options)
    target, device = files.layout, _device(options)
    schedule, skipped = _schedule(prompts, files, options, settings.max_tokens)
    start = locate(settings.start, settings.start_revision) if settings.start else None
    destination = Destination(folder, [each.folder for each in (files.source, start) if each])
    if start:
        layout = _adaptable(start, target)
        if layout.selector and settings.architecture == "dflash":
            raise OptionError(f"{start.name} is a DFlash2 drafter; leave out --architecture dflash")
        windows = {layer.attention.settings.window for layer in layout.layers}
        taps, window = layout.taps, None if None in windows else max(filter(None, windows))
    else:
        shape = _shape(settings, target, device)
        taps, window = shape.taps(target), max(shape.most_window, shape.block_size)
        # The defaults depend on the device, which may differ when the run resumes.
        settings = replace(
            settings, architecture=settings.architecture or "dflash2", **asdict(shape)
        )

    is_upgraded = settings.architecture == "dflash2" and not (start and layout.selector)
    longest = max(map(len, schedule.prompts)) + settings.max_tokens
    length = options.max_model_len or min(longest, target.max_positions)
    options = replace(options, max_model_len=length)

    files.source.fetch_weights()
    watch, budget = _Stopwatch(clock), 60 * settings.minutes
    record = _record(options, files, schedule, settings, start, taps)
    workspace = Workspace(destination)
    with destination.claimed():
        destination.pending(record, [])
        if (folder / "config.json").exists():
            log.info("%s is already complete. To train it further, give it as --from.", folder)
            workspace.remove()
            return read_json(folder / RECORD)
        destination.write(File.of_json(RECORD, record))

        if not workspace.has_state:
            watch.resume_at(workspace.read_generation_seconds())
            recorder = Recorder(taps, window, settings.max_tokens)
            engine = load_engine(options, progress, recorder.decoder, files)
            with closing(engine):
                generate(
                    RunningRequests(engine, recorder),
                    schedule,
                    workspace,
                    at_once=options.max_num_seqs,
                    clock=watch,
                    until=_GENERATION_SHARE * budget,
                    spare_bytes=_SPARE_BYTES + _state_bytes(target),
                )
            recorder.clear()

        statistics = reply_statistics(workspace, schedule.held_out, target.vocab_size, len(taps))
        if (is_upgraded or not start) and not workspace.has_start:
            if start:
                config, tensors = drafter_config(start).values, _tensors(start)
            else:
                config, tensors = new_drafter(target, shape, statistics)
            workspace.write_start(
                *as_dflash2(config, tensors, target) if is_upgraded else (config, tensors)
            )
        origin = start if start and not is_upgraded else locate(str(workspace.folder))
        layout = describe_drafter(origin, target)
        student = Student(layout, target, statistics.tap_sizes, device, _product_type(device))
        trainer = Trainer(student, workspace, schedule.held_out, watch)
        before = trainer.measure(layout.block_size - 1) if start else None
        if workspace.has_state:
            trainer.restore()
            watch.resume_at(trainer.saved_at)
            log.info("Resuming at step %d", trainer.steps)
        log.info("Training on %s tokens, on the %s", f"{trainer.tokens:,}", device.type.upper())
        trainer.train(until=(1 - _CLOSING_SHARE) * budget, least=_LEAST_TRAINING_SHARE * budget)

        block_size = layout.block_size if start else trainer.depth + 1
        trained = trainer.measure(block_size - 1)
        best = max(trained, before or 0)
        kept_start = best == before
        record["results"] = {
            "tokens_per_round": best,
            "tokens_per_round_before": before,
            "tokens_per_round_trained": trained,
            "kept_start": kept_start,
            "too_weak": is_too_weak(best),
            "skipped_prompts": skipped,
            "block_size": block_size,
            "held_out_lines": sorted(schedule.lines[: schedule.held_out]),
            "training_tokens": trainer.tokens,
            "steps": trainer.steps,
            "minutes": watch() / 60,
        }
        tensors = _tensors(origin)
        tensors |= student.frozen_tensors() if kept_start else student.tensors()
        config = dict(origin.config().values) if kept_start else _config(origin, block_size)
        # Weights that were neither trained on this target nor work with it are not its own.
        if not (kept_start and is_too_weak(best)):
            config[FINGERPRINT_KEY] = fingerprint(target)
        destination.write(tensor_file("model.safetensors", tensors))
        destination.write(File.of_json(RECORD, record))
        destination.write(File.of_json("config.json", config))
        workspace.remove()

        del trainer, student, tensors  # the model needs their memory
        release_gpu_memory()
        held_out, seconds = schedule.prompts[: schedule.held_out], _TIMING_SHARE * budget
        try:
            gain = speed_up(options, folder, held_out, settings.max_tokens, seconds, progress)
        except LeadoutError as error:
            log.warning("The drafter is saved, but its speed-up could not be measured: %s", error)
        else:
            record["results"]["speed_up"] = gain
            destination.write(File.of_json(RECORD, record))
    return record


def _device(options: EngineOptions) -> torch.device:
    return torch.device("cpu" if options.backend == "cpu" or gpu_fault() else "cuda")


def _product_type(device: torch.device) -> torch.dtype:
    """A processor without instructions for BF16 is slower in it than in FP32."""
    has_bf16 = device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if has_bf16 else torch.float32


def _tensors(drafter: Checkpoint) -> dict[str, torch.Tensor]:
    return {name: stored.read() for name, stored in drafter.headers().items()}


def _schedule(
    prompts: PromptFile, files: ModelFiles, options: EngineOptions, max_tokens: int
) -> tuple[PromptSchedule, int]:
    """With the number of prompts that are too long for it."""
    template, config = ChatTemplate.of(files.source), files.generation_config
    encoded, skipped = prompts.encode(
        files.tokenizer,
        ChatFormat(template, files.tokenizer, config, model_type=files.layout.model_type),
        vocab_size=files.layout.vocab_size,
        # A reply needs an anchor and a token after it.
        longest=(options.max_model_len or files.layout.max_positions) - 2,
    )
    lines = list(encoded)
    random.Random(0).shuffle(lines)
    return PromptSchedule(lines, [encoded[line] for line in lines], max_tokens), skipped


def _shape(settings: TrainingSettings, target: ModelLayout, device: torch.device) -> DrafterShape:
    # vLLM takes no reduced head on Laguna's kind of drafter.
    whole = device.type == "cuda" or target.model_type == "laguna"
    vocabulary = settings.draft_vocab_size or (target.vocab_size if whole else _CPU_VOCABULARY)
    return DrafterShape(
        layers=settings.layers or (5 if device.type == "cuda" else 1),
        block_size=settings.block_size or 16,
        draft_vocab_size=min(vocabulary, target.vocab_size),
    )


def _adaptable(start: Checkpoint, target: ModelLayout) -> DFlashLayout:
    layout = describe_drafter(start, target) if isinstance(start, SafetensorsCheckpoint) else None
    if not layout or any(matrix.is_quantized for matrix, _ in matrices(layout)):
        raise OptionError(f"--from needs a drafter in floating-point safetensors, not {start.name}")
    return layout


def _record(
    options: EngineOptions,
    files: ModelFiles,
    schedule: PromptSchedule,
    settings: TrainingSettings,
    start: Checkpoint | None,
    taps: Sequence[int],
) -> dict[str, Any]:
    """A run resumes only where this is unchanged. Its minutes may differ."""
    digest = hashlib.sha256()
    for prompt in schedule.prompts:
        digest.update(array("i", [*prompt, -1]))
    precisions = ("quantization", "dense_precision", "activation_precision", "kv_cache_dtype")
    pinned = asdict(settings) | {name: getattr(options, name) for name in precisions}
    del pinned["minutes"], pinned["start_revision"]
    if settings.architecture != "dflash2":
        del pinned["architecture"]  # it changes nothing
    if not start:
        pinned["taps"] = list(taps)  # the saved replies hold these layers' outputs
    pinned |= {"start": start and identify(start), "prompts_sha256": digest.hexdigest()}
    source = identify(files.source) | {"fingerprint": fingerprint(files.layout)}
    return {"version": RECORD_VERSION, "source": source, "recipe": pinned}


def _state_bytes(target: ModelLayout) -> int:
    """Generously: two saved states of a drafter of six layers."""
    return 2 * 12 * 6 * 20 * target.hidden_size**2


def _config(origin: Checkpoint, block_size: int) -> dict[str, Any]:
    config = dict(origin.config().values)
    for level in (config, config.get("dflash_config", {})):
        if "block_size" in level:
            level["block_size"] = block_size
        for key in level.keys() & {"dtype", "torch_dtype"}:
            level[key] = "bfloat16"
    return config
