"""One build of Leadout in a process of its own, which is used only through the Python API."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from benchmarks.timing import Reply, generate

ROOT = Path(__file__).parents[2]


class Side:
    def __init__(self, process):
        self._process = process
        self.package = self._answer()

    def generate(self, prompt, tokens, **sampling):
        print(json.dumps([prompt, tokens, sampling]), file=self._process.stdin, flush=True)
        return Reply(*self._answer())

    def _answer(self):
        if not (line := self._process.stdout.readline()):
            sys.exit(f"error: the build of {self._process.args[0]} stopped; its message is above")
        return json.loads(line)


@contextmanager
def started(python, options):
    """`options` are those of `leadout.load`."""
    # It would put the same package before each side's own.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [python, "-m", __name__, json.dumps(options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        yield Side(process)


def serve(options):
    """Answers each line of JSON with one."""
    import leadout

    with leadout.load(**options) as model:
        print(json.dumps(str(Path(leadout.__file__).parent)), flush=True)
        for prompt, tokens, sampling in map(json.loads, sys.stdin):
            print(json.dumps(generate(model, prompt, tokens, **sampling)), flush=True)


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
