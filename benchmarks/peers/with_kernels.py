"""Runs `python -m leadout ...` as on a processor whose best kernels are the ones named first."""

import sys
from unittest import mock

from leadout.cli.main import main

if __name__ == "__main__":
    kernels, _python, _flag, _package, *words = sys.argv[1:]
    with mock.patch("leadout.backends.cpu.backend.supported_kernels", lambda: [kernels]):
        sys.exit(main(words))
