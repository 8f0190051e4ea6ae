"""Real coding agents against the server, with a scripted model behind it.

Each gets an empty home folder, a cleared environment and a network of loopback alone. It must get
through an attached image, an image from a tool, its late and custom tools, and a compaction, and
then use those tools again. It fails on any 4xx or 5xx, and unless every turn but the first after
the compaction begins with 95% of the previous prompt, counted in whole pages.
"""

import json
import shutil
import subprocess
import sys

import pytest

from support.chat_models import TAGGED
from tests.clients.agents import AGENTS

pytestmark = pytest.mark.clients

ISOLATED = "unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_works_through_a_compaction_and_reuses_its_prompts(name, tmp_path, pytestconfig):
    for program in (AGENTS[name].program, "unshare", "ip"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not on the PATH; see docs/clients.md")
    if subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("cannot make a network namespace; allow user namespaces, or run as root")
    template = pytestconfig.getoption("--chat-template")
    subprocess.run(
        [*ISOLATED, sys.executable, "-m", "tests.clients.agent_check", name, tmp_path],
        input=template.read_text() if template else TAGGED,
        cwd=pytestconfig.rootpath,
        text=True,
        check=True,
    )
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert outcome["faults"] == []
    print(f"{len(outcome['shares'])} turns judged, the lowest share {min(outcome['shares']):.2%}")
