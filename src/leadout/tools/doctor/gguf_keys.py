"""Keys whose loss llama.cpp hides behind a default."""

import shlex

from leadout.checkpoints.gguf.container import GgufFile
from leadout.models.families.dflash_gguf_keys import key_faults
from leadout.tools.doctor.findings import Chart

_WINDOW_ROTARY = ("laguna.rope.freq_base_swa", "laguna.rope.dimension_count_swa")


def check_drafter_keys(file: GgufFile, chart: Chart) -> None:
    if file.architecture != "dflash" or not (faults := key_faults(file)):
        return
    command = ["leadout", "gguf", "repair", str(file.path), "OUT.gguf"]
    if any(fault.expected is None for fault in faults):
        command += ["--config", "CONFIG.json"]
    chart.fault(
        "gguf_keys",
        f"{'; '.join(map(str, faults))}. llama.cpp then refuses the file, or loses most drafts as "
        "the context grows",
        f"run `{shlex.join(command)}`",
    )


def check_target_keys(file: GgufFile, chart: Chart) -> None:
    if not file.values.get("laguna.attention.sliding_window"):
        return
    if missing := [key for key in _WINDOW_ROTARY if key not in file.values]:
        chart.fault(
            "gguf_keys",
            f"without {' and '.join(missing)}, the window layers take the full layers' rotary",
            "convert the file again with a current llama.cpp",
        )
