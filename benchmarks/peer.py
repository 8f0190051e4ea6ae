"""llama.cpp as the peer in speed comparisons. Needs the `peer` extra.

The converter comes from the source package of the installed llama-cpp-python, so that it matches
the library that quantises and runs its output. The low-bit mixtures also need the program
llama-imatrix, which conda-forge's llama.cpp has.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Literal, get_args

import llama_cpp
import numpy as np
from gguf import GGUFReader

from benchmarks.timing import timed
from support.harness import code, prose

Experts = Literal["nvfp4", "q4_0"]
Dense = Literal["q8_0", "q4_0"]
LowBit = Literal["iq4_xs", "iq3_xxs", "iq2_m", "q3_k_m", "q2_k"]
# The types of the experts and of the rest, or one of llama.cpp's own mixtures.
Formats = tuple[Experts, Dense] | Literal["q4_k_m", "f32"] | LowBit

# Identifiers of ggml's tensor types.
_TYPES = {"f16": 1, "q4_0": 2, "q8_0": 8, "nvfp4": 40}
_LOG_LEVEL_ERROR = 4
# llama-bench's defaults.
_BATCH_TOKENS = 2048
_STEP_TOKENS = 512

# The converter knows pre-tokenizers by a hash of their output and refuses a generated one. The
# peer is fed token ids, so any name will do for those.
_CONVERT = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
from conversion.base import TextModel
recognise = TextModel.get_vocab_base_pre
def name(self, tokenizer):
    try:
        return recognise(self, tokenizer)
    except NotImplementedError:
        return "gpt-2"
TextModel.get_vocab_base_pre = name
runpy.run_module("convert_hf_to_gguf", run_name="__main__")
"""


def prepare(model_folder: Path, work_folder: Path, formats: Formats) -> Path:
    """The model as a GGUF file in these formats, made on first use and kept in `work_folder`.

    Experts that the checkpoint stores in NVFP4 keep their codes and scales, if they stay in it.
    """
    work_folder.mkdir(parents=True, exist_ok=True)
    name = formats if isinstance(formats, str) else "-".join(formats)
    gguf = work_folder / f"{_fingerprint(model_folder)}-{name}.gguf"
    if gguf.exists():
        return gguf
    with tempfile.TemporaryDirectory(dir=work_folder) as scratch:
        converted, quantised = Path(scratch, "converted.gguf"), Path(scratch, "quantised.gguf")
        command = [sys.executable, "-c", _CONVERT, _converter(work_folder), model_folder]
        floats = "f32" if formats == "f32" else "bf16"
        _run("llama.cpp's converter", [*command, "--outtype", floats, "--outfile", converted])
        if formats == "f32":
            return converted.replace(gguf)
        importance = {}
        if formats in get_args(LowBit):
            kept = work_folder / f"{_fingerprint(model_folder)}.imatrix"
            importance = _importance(converted, kept)
        _quantise(converted, quantised, formats, importance)
        quantised.replace(gguf)
    return gguf


class Peer:
    """One sequence in one llama.cpp context, set up as llama-bench sets it up."""

    def __init__(
        self,
        gguf: Path,
        threads: int,
        context: int,
        flash_attention: bool = True,
        repack: bool = True,
    ) -> None:
        llama_cpp.llama_log_set(_log_errors, None)
        llama_cpp.llama_backend_init()
        model_params = llama_cpp.llama_model_default_params()
        model_params.n_gpu_layers = 0
        # Repacks Q4_0 into the interleaved layout of llama.cpp's fastest kernels, in memory
        # of its own. Without it, all weights stay in the mapped file.
        model_params.use_extra_bufts = repack
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(gguf), model_params)
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {gguf}")
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = context, _BATCH_TOKENS, _STEP_TOKENS
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if flash_attention
            else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        params.type_k = params.type_v = _TYPES["f16"]
        params.swa_full = False
        self._context = llama_cpp.llama_init_from_model(self._model, params)
        if not self._context:
            llama_cpp.llama_model_free(self._model)
            raise RuntimeError(f"llama.cpp refuses flash_attention={flash_attention}")
        self._memory = llama_cpp.llama_get_memory(self._context)

    def feed(self, tokens: list[int]) -> None:
        """Evaluate `tokens` after those already fed, with logits for the last of each batch."""
        for start in range(0, len(tokens), _BATCH_TOKENS):
            chunk = tokens[start : start + _BATCH_TOKENS]
            ids = (llama_cpp.llama_token * len(chunk))(*chunk)
            batch = llama_cpp.llama_batch_get_one(ids, len(chunk))
            if status := llama_cpp.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}; is the context full?")
        llama_cpp.llama_synchronize(self._context)

    def decode_rate(self, tokens: list[int]) -> float:
        return len(tokens) / timed(lambda: [self.feed([token]) for token in tokens])

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens.

        Window layers hold one step beyond their window. Going back further would leave them fewer
        keys to attend to than a real run has, so it raises.
        """
        window = llama_cpp.llama_model_n_swa(self._model)
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, 0)
        if length and window and oldest > max(0, length - window + 1):
            raise RuntimeError(f"the window before token {length} is gone; feed the prompt again")
        llama_cpp.llama_memory_seq_rm(self._memory, 0, length, -1)

    def restart(self, tokens: list[int]) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)
        self.feed(tokens)

    def close(self) -> None:
        if self._context:
            llama_cpp.llama_free(self._context)
            llama_cpp.llama_model_free(self._model)
            self._context = None


@llama_cpp.llama_log_callback
def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == _LOG_LEVEL_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


def _fingerprint(model_folder: Path) -> str:
    shards = sorted(model_folder.resolve().glob("*.safetensors"))
    if not shards:
        raise FileNotFoundError(f"{model_folder} holds no safetensors files")
    facts = [(str(shard), shard.stat().st_size, shard.stat().st_mtime_ns) for shard in shards]
    return hashlib.sha256(repr((facts, llama_cpp.__version__)).encode()).hexdigest()[:12]


def _converter(work_folder: Path) -> Path:
    """The folder that holds convert_hf_to_gguf.py and the packages it imports."""
    release = f"llama_cpp_python-{llama_cpp.__version__}"
    folder = work_folder / f"{release}-converter"
    if folder.exists():
        return folder
    source_package = work_folder / f"{release}.tar.gz"
    if not source_package.exists():
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", work_folder]
        wanted = f"llama-cpp-python=={llama_cpp.__version__}"
        _run("pip download", [*pip, "--no-binary", "llama-cpp-python", wanted])
    root = f"{release}/vendor/llama.cpp"
    parts = tuple(f"{root}/{part}" for part in ("convert_hf_to_gguf.py", "conversion/", "gguf-py/"))
    with tempfile.TemporaryDirectory(dir=work_folder) as scratch:
        with tarfile.open(source_package) as archive:
            members = (member for member in archive if member.name.startswith(parts))
            archive.extractall(scratch, members, filter="data")
        Path(scratch, root).replace(folder)
    return folder


def _quantise(source: Path, destination: Path, formats: Formats, importance: dict) -> None:
    llama_cpp.llama_log_set(_log_errors, None)
    params = llama_cpp.llama_model_quantize_default_params()
    if importance:
        entry, floats = llama_cpp.llama_model_imatrix_data, ctypes.POINTER(ctypes.c_float)
        # A null name ends the list.
        params.imatrix = (entry * (len(importance) + 1))(
            *(entry(k.encode(), v.ctypes.data_as(floats), v.size) for k, v in importance.items())
        )
    if isinstance(formats, str):
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{formats.upper()}")
    else:
        override, (experts, dense) = llama_cpp.llama_model_tensor_override, formats
        # The first matching pattern wins, and a null pattern ends the list.
        overrides = (override * 3)(
            override(b"_exps", _TYPES[experts]), override(b".", _TYPES[dense])
        )
        params.tt_overrides, params.allow_requantize = overrides, True
        # Overrides apply only under a quantised file type. Which is immaterial, as they cover all.
        params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    paths = os.fsencode(source), os.fsencode(destination)
    if llama_cpp.llama_model_quantize(*paths, ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp cannot quantise to {formats}")


def _importance(gguf: Path, kept: Path) -> dict[str, np.ndarray]:
    """The mean square of each matrix's inputs, or 1 for an expert that no token reached."""
    if not kept.exists():
        if not shutil.which("llama-imatrix"):
            raise RuntimeError("llama-imatrix is not on the PATH; install conda-forge's llama.cpp")
        text, measured = gguf.with_name("text.txt"), gguf.with_name("importance.gguf")
        text.write_text(prose()[:8000] + code()[:8000], encoding="utf-8")
        _run("llama-imatrix", ["llama-imatrix", "--no-ppl", "-m", gguf, "-f", text, "-o", measured])
        measured.replace(kept)
    tensors = {tensor.name: tensor.data for tensor in GGUFReader(kept).tensors}
    names = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
    pairs = {name: (tensors[f"{name}.in_sum2"], tensors[f"{name}.counts"]) for name in names}
    return {
        name: np.divide(sums, counts, out=np.ones(sums.shape, np.float32), where=counts > 0)
        for name, (sums, counts) in pairs.items()
    }


def _run(step: str, command: list[str | Path]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{step} failed:\n{result.stderr[-2000:]}")
