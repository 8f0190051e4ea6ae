"""Reading many small matrices with several requests at the disk at once."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from leadout.checkpoints.stored import StoredMatrix
from leadout.checkpoints.tensors import Reading
from leadout.quant.matrices import Matrix

_THREADS = 4
_AHEAD_BYTES = 32 * 2**20


def read_ahead(stored: Iterable[StoredMatrix], reading: Reading) -> Iterator[Matrix]:
    """Each matrix in order, while the next ones are being read."""
    pending, pending_bytes = deque[tuple[int, Future[Matrix]]](), 0
    with ThreadPoolExecutor(_THREADS, "leadout-reader") as pool:
        for matrix in stored:
            pending.append((matrix.nbytes, pool.submit(matrix.read, reading)))
            pending_bytes += matrix.nbytes
            while pending_bytes > _AHEAD_BYTES and len(pending) > 1:
                pending_bytes -= pending[0][0]
                yield pending.popleft()[1].result()
        while pending:
            yield pending.popleft()[1].result()
