import sys

import pytest

from benchmarks.__main__ import main
from benchmarks.builds import command
from benchmarks.timing import Reply, in_turns


def test_the_sides_take_turns_in_both_orders_and_keep_their_own_results():
    calls = []
    sides = [lambda turn, name=name: calls.append(name) or f"{name}{turn}" for name in "ab"]
    assert in_turns(sides, range(3)) == [["a0", "a1", "a2"], ["b0", "b1", "b2"]]
    assert "".join(calls) == "abbaab"


@pytest.mark.parametrize(
    ("name", "steps", "cells", "agreed"),
    [
        ("ngram", [[1], [2, 3]], ("1 of 1", "1 of 1"), True),
        ("ngram", [[1], [2], [3]], ("1 of 1", "0 of 1"), False),
        ("planner", [[1], [2], [3]], ("1 of 1", ""), True),
        ("planner", [[1], [2, 4]], ("0 of 1", ""), False),
    ],
)
def test_tokens_are_always_compared_and_steps_at_a_fixed_depth(name, steps, cells, agreed):
    ours, theirs = [Reply([[1], [2, 3]], 1, 0.5)], [Reply(steps, 1, 1)]
    row, found = command.compare("decode", name, ours, theirs, 8)
    assert (row[2:5], row[-2:], found) == (("4.0", "2.0", "2.000 (2.000 to 2.000)"), cells, agreed)


def test_a_build_that_reads_seeds_otherwise_is_found_out(tiny_model, tmp_path, monkeypatch, capsys):
    (other := tmp_path / "bin" / "python").parent.mkdir()
    other.write_text(f"""#!/bin/sh\nsed -u 's/"seed": /&7/' | "{sys.executable}" "$@"\n""")
    other.chmod(0o755)
    drafting = command.drafting
    monkeypatch.setattr(command, "drafting", lambda path: {"DFlash": drafting(path)["DFlash"]})
    sizes = "--runs=1", "--turns=2", "--tokens=16", "--prefill=40", '--load={"threads": 1}'
    with pytest.raises(SystemExit, match="replies differ"):
        main(["builds", str(tmp_path), f"--model={tiny_model()}", *sizes])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "DFlash" in line]
    assert {row[0].removeprefix("| "): row[-2] for row in rows} == {
        "prefill": "2 of 2",
        "decode, greedy": "2 of 2",
        "decode, 0.7, top-p 0.95": "0 of 2",
    }
