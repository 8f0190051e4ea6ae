"""A whole examination: the target, its drafter, their revisions and the probe."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.locate import locate
from leadout.config.engine import EngineOptions
from leadout.config.speculative import SpeculativeConfig
from leadout.engine.interface import Engine
from leadout.errors import CheckpointError, OptionError
from leadout.models.describe import drafter_config
from leadout.models.families.dflash import block_size
from leadout.speculation import pairing
from leadout.speculation.fingerprint import matches
from leadout.tools.doctor import probe
from leadout.tools.doctor.drafter import examine_drafter
from leadout.tools.doctor.findings import Chart, Finding
from leadout.tools.doctor.target import Target, examine_target

# These have been replaced under one name, by checkpoints of another size or for another drafter.
_REPLACED = "poolside/Laguna-"
# What Leadout does not mind, so that the probe can still run.
_HARMLESS = (
    "bad_pair",
    "end_token_missing",
    "end_token_not_special",
    "gguf_keys",
    "ignore_list",
    "input_scale_missing",
)


@dataclass(frozen=True)
class Examination:
    model: Checkpoint
    drafter: Checkpoint | None
    charts: Sequence[Chart]
    measurements: Sequence[probe.Measurement] | None

    @property
    def findings(self) -> list[Finding]:
        """Faults first."""
        found = [finding for chart in self.charts for finding in chart.findings]
        return sorted(found, key=lambda finding: finding.severity != "fault")

    def describe(self) -> dict[str, Any]:
        """As JSON values. These keys are public."""
        sources = {"model": self.model, "drafter": self.drafter}
        measured = self.measurements
        return {
            "version": 1,
            **{key: s and {"name": s.name, "commit": s.commit} for key, s in sources.items()},
            "ok": all(finding.severity != "fault" for finding in self.findings),
            "findings": [asdict(finding) for finding in self.findings],
            "notes": [
                {"subject": chart.subject, "text": note}
                for chart in self.charts
                for note in chart.notes
            ],
            "probe": None if measured is None else [each._asdict() for each in measured],
        }


def examine(
    options: EngineOptions, load: Callable[[EngineOptions], Engine] | None = None
) -> Examination:
    """Without a drafter in `options`, it takes the model's own. With `load`, it probes."""
    source, charts = locate(options.model, options.revision), (Chart("model"), Chart("drafter"))
    speculative, measurements = options.speculative, None
    named = speculative.model
    drafter = locate(named, speculative.revision, drafter=True) if named else None
    _check_revision(source, options.revision, "--revision", charts[0])
    target = examine_target(source, charts[0])
    if drafter:
        _check_revision(drafter, speculative.revision, "--drafter-revision", charts[1])
    else:
        drafter = _own_drafter(target, speculative.revision, charts[0])
    if drafter:
        examine_drafter(drafter, target, charts[1])
    if load:
        faults = [f for c in charts for f in c.findings if f.severity == "fault"]
        if any(fault.code not in _HARMLESS for fault in faults):
            charts[0].notes.append("The probe was not run; mend the faults first.")
        elif not target.layout or not (drafter or target.layout.mtp):
            raise OptionError("--probe needs a drafter, and this model has none; give --drafter")
        else:
            with closing(load(_probing(options, target.layout.max_positions, drafter))) as engine:
                measurements = probe.measure(engine)
            is_own = bool(drafter and _is_own(drafter, target))
            probe.judge(measurements, charts[1], fingerprint_matches=is_own)
    elif drafter and not charts[1].findings:
        charts[1].notes.append(
            "Its fingerprint matches this model. Only --probe can show how well it drafts."
            if _is_own(drafter, target)
            else "Only --probe can show that it was trained for these very weights."
        )
    return Examination(source, drafter, charts, measurements)


def _is_own(drafter: Checkpoint, target: Target) -> bool:
    try:
        return target.layout is not None and matches(drafter_config(drafter).values, target.layout)
    except CheckpointError:  # the model's weights are not downloaded
        return False


def _check_revision(source: Checkpoint, revision: str | None, flag: str, chart: Chart) -> None:
    if not source.commit or re.fullmatch("[0-9a-f]{7,40}", revision or ""):
        return
    remedy = f"pin it with {flag} {source.commit}"
    if source.name.startswith(_REPLACED):
        problem = (
            "its revision is not pinned, and its publisher has replaced weights under one name"
        )
        chart.warn("unpinned", problem, remedy)
    else:
        chart.notes.append(f"The revision is not pinned, so it may change; {remedy}.")


def _own_drafter(target: Target, revision: str | None, chart: Chart) -> Checkpoint | None:
    """The one that `serve` would take."""
    generation = target.generation.values if target.generation else {}
    paired = target.layout and pairing.paired_drafter(target.source, target.layout, generation)
    if not paired:
        return None
    name, revision = paired[0], revision or paired[1]
    if (named := pairing.named_drafter(generation)) not in (name, None):
        own = {"method": "dflash", "model": name} | ({"revision": revision} if revision else {})
        chart.notes.append(
            f"The generation config names {named}, the drafter of the unquantised model. "
            f"Give vLLM this one: --speculative-config '{json.dumps(own)}'"
        )
    try:
        return locate(name, revision)
    except CheckpointError as error:
        chart.notes.append(f"Its own drafter was not checked: {error}.")
        return None


def _probing(options: EngineOptions, positions: int, drafter: Checkpoint | None) -> EngineOptions:
    """Without a drafter, it is of the model's own MTP head."""
    fixed = SpeculativeConfig(adaptive=False, num_speculative_tokens=probe.DEPTH)
    if drafter:
        depth = min(probe.DEPTH, block_size(drafter_config(drafter)) - 1)
        fixed = replace(
            fixed, model=drafter.name, revision=drafter.commit, num_speculative_tokens=depth
        )
    length = options.max_model_len or min(probe.DEFAULT_LENGTH, positions)
    return replace(options, max_model_len=length, max_num_seqs=1, speculative=fixed)
