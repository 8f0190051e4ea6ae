"""Request bodies that come compressed."""

import gzip
import io
import sys
import zlib

from leadout.server.failures import Failure

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def inflated(body: bytes, encoding: str, most: int) -> bytes:
    """Its first `most` bytes. The rest is never inflated."""
    if encoding not in ("gzip", "x-gzip", "zstd"):
        raise Failure(415, f"the Content-Encoding {encoding!r:.80} is not gzip or zstd")
    source = io.BytesIO(body)
    try:
        with zstd.ZstdFile(source) if encoding == "zstd" else gzip.GzipFile(fileobj=source) as file:
            return file.read(most)
    except (EOFError, OSError, zlib.error, zstd.ZstdError) as error:
        raise Failure(400, f"the body is not valid {encoding}: {error}") from None
