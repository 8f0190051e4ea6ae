"""Whether the files of a safetensors checkpoint are all there, whole, and as the index says."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.files import read_json
from leadout.checkpoints.safetensors.index import INDEX, UNLISTED_SHARD, shard_names
from leadout.checkpoints.safetensors.remote import CONNECTIONS, is_remote, peek_shard
from leadout.checkpoints.tensors import StoredTensor
from leadout.tools.doctor.findings import DOWNLOAD_AGAIN, Chart, examples


def read_shards(source: Checkpoint, chart: Chart) -> tuple[dict[str, StoredTensor], bool]:
    """The tensors of the shards that can be read, and whether those are all."""
    names: list[str] = []
    with chart.checking("index", f"restore {INDEX} from the same revision as the shards"):
        names = shard_names(source.folder)
    present = [n for n in names if is_remote(source, n) or (source.folder / n).exists()]
    if missing := [name for name in names if name not in present]:
        chart.fault(
            "shard_missing",
            f"{len(missing)} of {len(names)} files of weights are missing: {examples(missing)}",
            "finish the download, at the revision that the other files have",
        )
    shards: dict[str, Mapping[str, StoredTensor]] = {}
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        reads: list[Future[dict[str, StoredTensor]]] = [
            pool.submit(peek_shard, source, name) for name in present
        ]
        for name, read in zip(present, reads, strict=True):
            with chart.checking("shard_damaged", "delete the file and download it again"):
                shards[name] = read.result()
    tensors: dict[str, StoredTensor] = {}
    for name, shard in shards.items():
        if twice := sorted(shard.keys() & tensors.keys()):
            chart.fault(
                "tensor_twice",
                f"{name} and {tensors[twice[0]].path.name} both hold {examples(twice)}",
                f"the files come from different revisions, so {DOWNLOAD_AGAIN}, in a new folder",
            )
        tensors.update(shard)
    if names and (source.folder / INDEX).exists():
        _check_index(source, shards, chart)
    strays = sorted({path.name for path in source.folder.glob("model*.safetensors")} - set(names))
    if names and strays:
        chart.warn(
            "shard_stray",
            f"{examples(strays)} lie beside the weights, and no index names them; an engine that "
            "reads every file would mix two revisions",
            f"move them out of the folder, or restore the {INDEX} that belongs to them",
        )
    return tensors, bool(names) and len(shards) == len(names)


def _check_index(
    source: Checkpoint, shards: Mapping[str, Mapping[str, StoredTensor]], chart: Chart
) -> None:
    places = read_json(source.folder / INDEX)["weight_map"]
    absent = [t for t, name in places.items() if name in shards and t not in shards[name]]
    listed = (shard for name, shard in shards.items() if not UNLISTED_SHARD.fullmatch(name))
    unlisted = [tensor for shard in listed for tensor in shard if tensor not in places]
    for tensors, problem in (
        (absent, "names tensors that are not in the file that it gives"),
        (unlisted, "leaves out tensors that the files hold"),
    ):
        if tensors:
            chart.fault(
                "index",
                f"{INDEX} {problem}: {examples(tensors)}",
                "download the index and the shards from one revision, with --revision",
            )
