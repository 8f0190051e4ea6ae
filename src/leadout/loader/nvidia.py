"""What an NVIDIA GPU or its host would refuse during the load, found before the download."""

from dataclasses import replace

from leadout.backends.cuda.pinning import pinnable_bytes
from leadout.backends.cuda.requirements import head_fault
from leadout.backends.device_memory import gibibytes
from leadout.errors import OptionError
from leadout.loader.fitting import fit
from leadout.loader.plan import Plan
from leadout.loader.resolve import ModelFiles


def require_kernels(files: ModelFiles) -> None:
    drafters = files.drafter.layout.layers if files.drafter else ()
    for layer in (*files.layout.layers, *drafters):
        if reason := head_fault(layer.attention.settings.head_dim):
            raise OptionError(f"the cuda back end cannot run this: {reason}; use --backend cpu")
    if files.layout.has_uneven_experts:
        raise OptionError(
            "the cuda back end cannot run this: the experts of a layer have several formats; "
            "use --backend cpu"
        )


def fit_within_pinnable(asked: Plan) -> Plan:
    """As `fit`, on this very machine. No interface tells how much a host pins, so it is tried."""
    plan = fit(asked)
    if not plan.fits or plan.slow_tier != "host":
        return plan
    if (pinned := pinnable_bytes(plan.slow_bytes)) >= plan.slow_bytes:
        return plan
    if (within := fit(replace(asked, slow_tier_bytes=pinned))).fits:
        return within
    raise OptionError(
        f"the routed experts need {gibibytes(plan.slow_bytes)} of pinned memory, but this host "
        f"pins only {gibibytes(pinned)}. WSL2 has such a limit, and Linux itself has none; "
        "use a checkpoint that fits the GPU, or --backend cpu"
    )
