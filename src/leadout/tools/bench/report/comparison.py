"""Several runs side by side: a section for each benchmark, and then what each run was."""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from leadout.tools.bench.listing import EngineFlags, SpeedTest
from leadout.tools.bench.reading import Run
from leadout.tools.bench.report import agent, loops, spec, speed
from leadout.tools.bench.report.blocks import UNKNOWN, Section, Table, percent
from leadout.tools.bench.results import (
    FORMAT,
    VERSION,
    AgentResult,
    Hardware,
    LoopsResult,
    SpecResult,
    SpeedResult,
)
from leadout.tools.bench.text import printable

_LONGEST_NAME = 60
_SHORT_REVISION = 8

K = TypeVar("K")


class _Setup(NamedTuple):
    source: str
    engine: str | None
    model: str | None
    revision: str | None
    quantization: str | None
    hardware: str | None
    speculation: str | None


class Comparison:
    """A run is named by its label, else its engine, else its file. A name is unique within one
    benchmark, and may stand for one server in several."""

    def __init__(self, files: Sequence[tuple[Path, Run]]) -> None:
        uses = Counter((_benchmark(run), _name(run)) for _, run in files)
        self._runs: dict[tuple[str, str], Run] = {}
        for path, run in files:
            benchmark, name = _benchmark(run), _name(run)
            if uses[benchmark, name] > 1 and not (isinstance(run, SpeedTest) or run.label):
                name = printable(path.stem, _LONGEST_NAME)
            names = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
            self._runs[next((benchmark, n) for n in names if (benchmark, n) not in self._runs)] = (
                run
            )

    def sections(self) -> list[Section]:
        names = dict.fromkeys(name for _, name in self._runs)
        colours = {name: series for series, name in enumerate(names)}
        sections = []
        speeds = {
            n: r for (_, n), r in self._runs.items() if isinstance(r, SpeedResult | SpeedTest)
        }
        if speeds:
            sections.append(speed.comparison(speeds, colours))
        if replays := self._of(AgentResult):
            sections.append(agent.section(replays, colours))
        if specs := self._of(SpecResult):
            sections.append(spec.section(specs, colours))
        if looped := self._of(LoopsResult):
            sections.append(loops.section(looped, colours))
        return [*sections, self._setups()]

    def as_json(self) -> dict[str, Any]:
        runs = []
        for (benchmark, name), run in self._runs.items():
            if isinstance(run, SpeedResult | SpeedTest):
                rows = [row._asdict() for row in speed.medians(name, run)]
            else:
                rows = [{"run": name, **row.model_dump()} for row in run.rows]
            runs.append({"run": name, "kind": benchmark, **_setup(run)._asdict(), "rows": rows})
        notes = [note for section in self.sections() for note in section.notes]
        return {
            "format": FORMAT,
            "version": VERSION,
            "kind": "compare",
            "runs": runs,
            "notes": notes,
        }

    def _of(self, kind: type[K]) -> dict[str, K]:
        return {name: run for (_, name), run in self._runs.items() if isinstance(run, kind)}

    def _setups(self) -> Section:
        rows = []
        for (_, name), run in self._runs.items():
            setup = _setup(run)
            model = setup.model and "@".join(
                filter(None, (setup.model, (setup.revision or "")[:_SHORT_REVISION]))
            )
            cells = (setup.engine, model, setup.quantization, setup.hardware, setup.speculation)
            rows.append((name, setup.source, *(cell or UNKNOWN for cell in cells)))
        header = ("Run", "Source", "Engine", "Model", "Weights", "Hardware", "Speculation")
        table = Table(header, rows, text_columns=len(header), caption="A dash means unknown.")
        models = {_setup(run).model for run in self._runs.values()}
        notes = ["The runs do not all name the same model."] * (len(models) > 1)
        return Section("Runs", [table], notes=notes)


def _benchmark(run: Run) -> str:
    return "speed" if isinstance(run, SpeedTest) else run.kind


def _name(run: Run) -> str:
    if isinstance(run, SpeedTest):
        chip = (run.hardware.chip_family or run.hardware.gpu_name) if run.hardware else None
        name = " on ".join(filter(None, (run.engine_name or "listed", chip)))
    else:
        name = run.label or run.server.engine or run.server.model
    return printable(name, _LONGEST_NAME)


def _setup(run: Run) -> _Setup:
    if isinstance(run, SpeedTest):
        verified = {True: "listing, verified", False: "listing, unverified", None: "submission"}
        return _Setup(
            verified[run.verified_run],
            _words(run.engine_name, run.engine_version),
            run.hf_id,
            run.model_revision,
            run.quantization,
            _hardware(run.hardware),
            _listed_speculation(run.engine_flags or EngineFlags()),
        )
    server = run.server
    return _Setup(
        f"bench {run.kind}, {run.created[:10]}",
        _words(server.engine, server.engine_version),
        # A path says little to a reader, and may hold the user's name.
        Path(server.model).name if server.model.startswith(("/", "~")) else server.model,
        server.revision,
        server.quantization,
        _hardware(run.hardware) if isinstance(run, SpeedResult) else None,
        _measured_speculation(run),
    )


def _hardware(hardware: Hardware | None) -> str | None:
    if hardware is None:
        return None
    name, memory_gb = hardware.cpu, hardware.ram_gb
    if hardware.hw_class == "UNIFIED":
        name = _words(hardware.chip_vendor, hardware.chip_variant or hardware.chip_family)
        memory_gb = hardware.unified_memory_gb
    elif hardware.hw_class != "CPU_ONLY":
        count = f"{hardware.gpu_count} \N{MULTIPLICATION SIGN}" * ((hardware.gpu_count or 1) > 1)
        name, memory_gb = _words(count, hardware.gpu_name or "GPU"), hardware.vram_gb
    return ", ".join(filter(None, (name, f"{memory_gb:g} GB" if memory_gb else None))) or None


def _listed_speculation(flags: EngineFlags) -> str | None:
    if flags.spec_decoding is False:
        return "off"
    parts = [flags.spec_method or ("on" if flags.spec_decoding else None)]
    parts += [f"window {flags.spec_num_tokens}"] if flags.spec_num_tokens else []
    if flags.spec_acceptance_rate is not None:
        parts.append(f"{percent(flags.spec_acceptance_rate, 0)} accepted")
    return ", ".join(filter(None, parts)) or None


def _measured_speculation(run: SpeedResult | SpecResult | LoopsResult | AgentResult) -> str | None:
    if isinstance(run, LoopsResult):
        return None
    counts = run.rows if isinstance(run, SpecResult) else [sample.drafts for sample in run.samples]
    known = [count for count in counts if count.is_sound]
    if drafted := sum(count.drafted or 0 for count in known):
        return f"{sum(count.accepted or 0 for count in known):,} of {drafted:,} accepted"
    return "nothing drafted" if known else None


def _words(*words: str | None) -> str | None:
    return " ".join(filter(None, words)) or None
