"""Planning every GGUF file of a repository. The keys of the result are public."""

from dataclasses import replace
from typing import Any

from leadout.backends.device_memory import DeviceMemory
from leadout.checkpoints.gguf.choice import matching
from leadout.checkpoints.locate import gguf_repository
from leadout.config.engine import EngineOptions
from leadout.errors import LeadoutError, UnsupportedTypeError
from leadout.loader.apple import asked_plan
from leadout.loader.fitting import fit
from leadout.loader.report import report
from leadout.loader.resolve import resolve


def survey(
    options: EngineOptions, memory: DeviceMemory, host_bytes: int | None, *, here: bool
) -> dict[str, Any] | None:
    """`None` unless the model is a repository that leaves a choice of files."""
    listing = gguf_repository(options.model, options.revision)
    if not listing or len(models := matching(listing.variants, "")) < 2:
        return None
    commit, files = listing.commit, []
    for variant in models:
        name = variant.parts[0]
        chosen = replace(options, model=f"{options.model}:{name}", revision=commit)
        plan = None
        try:
            own = resolve(chosen)
            plan = report(fit(asked_plan(chosen, own, memory, host_bytes)), here=here)
            verdict, reason = "fits" if plan["fits"] else "too_large", plan["refusal"]
        except LeadoutError as error:
            verdict = "unsupported" if isinstance(error, UnsupportedTypeError) else "failed"
            reason = str(error)
            for snapshot in listing.snapshots:
                reason = reason.replace(str(snapshot / name), "it")
        outcome = {"verdict": verdict, "reason": reason, "plan": plan}
        files.append({"file": name, "bytes": variant.nbytes, **outcome})
    return {
        "version": 1,
        "model": {"name": options.model, "commit": commit},
        "fits": any(file["verdict"] == "fits" for file in files),
        "files": files,
    }
