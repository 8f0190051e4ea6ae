"""Planning every GGUF file of a repository. The keys of the result are public."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from leadout.checkpoints.gguf.choice import matching
from leadout.checkpoints.locate import gguf_repository
from leadout.config.engine import EngineOptions
from leadout.errors import LeadoutError, UnsupportedTypeError
from leadout.loader.plan import Plan
from leadout.loader.report import report


def survey(
    options: EngineOptions, planned: Callable[[EngineOptions], Plan], *, here: bool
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
            plan = report(planned(chosen), here=here)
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
