"""Failures whose message is written for the user: it names the cause and, if any, the remedy."""


class LeadoutError(Exception):
    """Base of every error that is reported without a traceback."""


class CheckpointError(LeadoutError):
    """A model or drafter is missing, damaged or of a kind that is not supported."""


class UnsupportedTypeError(CheckpointError):
    """The file may be sound, but it holds a weight type that Leadout cannot read."""

    REMEDY = "use a checkpoint in one of the formats that docs/models.md lists"


class OptionError(LeadoutError):
    """A start-up option is invalid, or cannot be honoured on this machine."""


class SelfCheckError(OptionError):
    """A back end computes wrongly on this machine."""


class RequestError(LeadoutError):
    """A request is invalid. Other requests are unaffected."""


class OverloadedError(LeadoutError):
    """The engine cannot take the request now: its queue is full, or it is shutting down."""


class HostMemoryError(LeadoutError):
    """The host cannot pin more memory for a GPU. Taking less of the GPU would need still more."""


GPU_MEMORY_REMEDY = (
    "the GPU ran out of memory; stop other programs that use it, or lower "
    "--gpu-memory-utilization, so that the plan leaves more room"
)


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """PyTorch's allocator, CUDA and Triton each raise a type of their own for it."""
    return isinstance(error, RuntimeError) and "out of memory" in str(error)


def engine_failure(error: Exception) -> LeadoutError:
    """What a request is told of an error that is not one of ours."""
    return LeadoutError(
        GPU_MEMORY_REMEDY if is_out_of_gpu_memory(error) else f"the engine failed: {error!r}"
    )
