"""The loop guard's flags."""

import pytest

from leadout.cli.commands import serve
from leadout.cli.flags.settings import resolve
from leadout.engine.interface import GuardSettings
from leadout.errors import OptionError


def server(flags):
    return resolve(serve.parser().parse(["model", *flags.split()])).server


@pytest.mark.parametrize(
    ("flags", "mode", "budget"),
    [
        ("", "on", None),
        ("--no-loop-guard --reasoning-budget 0", "off", 0),
        ("--loop-guard false --reasoning-budget -1", "off", -1),
        ("--no-loop-guard --loop-guard stop --reasoning-budget 2K", "stop", 2048),
    ],
)
def test_they_set_the_servers_guard(flags, mode, budget):
    assert server(flags).guard == GuardSettings(mode=mode, thinking_budget=budget)


@pytest.mark.parametrize(
    "flags",
    [
        "--loop-guard maybe",
        "--loop-nudge --no-loop-guard",
        "--reasoning-budget -5",
        "--reasoning-budget-message Done.</think>",
    ],
)
def test_a_bad_value_is_refused_by_its_flags_name(flags):
    with pytest.raises(OptionError, match=flags.split()[0]):
        server(flags)
