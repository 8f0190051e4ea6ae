import subprocess
import sys

import pytest

from benchmarks.__main__ import BENCHMARKS, main

NEEDED = {"gpu-compile": "triton", "apple": "mlx"}


@pytest.mark.parametrize(
    ("words", "shown"), [(["--help"], BENCHMARKS), (["gpu", "--help"], ["--quick"])]
)
def test_the_list_and_the_gpus_command_need_no_installed_package(pytestconfig, words, shown):
    command = [sys.executable, "-S", "-m", "benchmarks", *words]
    lines = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True).splitlines()
    assert {line.split()[0] for line in lines if line} >= set(shown)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_benchmark_has_help(name, capsys):
    if name in NEEDED:
        pytest.importorskip(NEEDED[name])
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: python -m benchmarks {name} ")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sped"], "invalid choice: 'sped'"),
        (["speed", "gguff"], "there is no table gguff"),
        (["speculation", "--runs=0"], "must be at least 1"),
        (["builds", "/no/such/python"], "there is no interpreter at /no/such/python"),
    ],
)
def test_what_it_refuses(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert message in capsys.readouterr().err
