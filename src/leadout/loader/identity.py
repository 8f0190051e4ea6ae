"""Names for what is kept on disk between starts, which change with all that it depends on."""

import ast
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from leadout.backends.interface import Backend
from leadout.checkpoints.checkpoint import Checkpoint
from leadout.loader.plan import Plan

_SAMPLES, _SAMPLE_BYTES = 64, 4096
# The code on the way from a checkpoint's bytes to a converted matrix, and from there to a page.
# Hashing it cannot be forgotten, as raising a version number can.
_READING = ("quant/*", "checkpoints/**/*", "models/binding", "models/parts", "models/families/*")
_SHARED = [
    f"backends/{name}"
    for name in ("coding", "converter", "interface", "page_copy", "paging", "recurrence", "tensors")
]
_COMPUTING = ("models/*", "backends/{name}/**/*", *_SHARED)
_PACKING = ("backends/{name}/converter", "backends/{name}/packing")
# Modules among those that decide no bit. A new module counts until it is named here.
_BYSTANDERS = re.compile(
    "hub.*|locate|releases|remote|listing|choice|room|staging|writer|tokenizer|vocabulary|"
    "description|memory|requirements|trials|cores|expert_folder|picking|sampling"
)


def experts_identity(plan: Plan, backend: Backend) -> str:
    """When it changes, the copy is compared with the experts, and rewritten only if they differ."""
    code = _code_digest(plan.machine.device.name, (*_READING, *_PACKING))
    return _digest(code, backend.arithmetic, _stamps(plan.files.source), plan.conversion.experts)


def pages_identity(plan: Plan, backend: Backend) -> str:
    """Of what one rank's pages depend on, besides their tokens and the other ranks."""
    summing = ["distributed/group"] if plan.options.tensor_parallel_size > 1 else []
    return _digest(
        _code_digest(plan.machine.device.name, (*_READING, *_COMPUTING, *summing)),
        (backend.arithmetic, torch.__version__, plan.kv_cache_dtype, plan.options.w4a4),
        (_stamps(plan.files.source), plan.conversion),
        plan.drafter and (_stamps(plan.drafter.source), plan.drafter_conversion),
    )


def _code_digest(backend_name: str, patterns: Sequence[str]) -> str:
    """Comments, docstrings and the layout of lines do not count."""
    root = Path(__file__).parents[1]
    paths = {
        path for each in patterns for path in root.glob(f"{each}.py".format(name=backend_name))
    }
    counted = (path for path in sorted(paths) if not _BYSTANDERS.fullmatch(path.stem))
    return _digest(*(_statements(path) for path in counted))


def _statements(path: Path) -> str:
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return ast.dump(tree)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _stamps(source: Checkpoint) -> tuple[object, ...]:
    """Of a checkpoint's config and files."""
    return source.config().values, list(map(_stamp, sorted(source.weight_files())))


def _stamp(path: Path) -> tuple[object, ...]:
    """Hashing all of it would take minutes. An edit or a replacement changes one of its times.

    The samples are for images, such as squashfs, that give every file the same times.
    """
    status, digest = path.stat(), hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for sample in range(_SAMPLES):
            file.seek(status.st_size * sample // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, digest.hexdigest()
