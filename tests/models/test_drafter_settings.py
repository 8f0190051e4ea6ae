"""The settings that vLLM reads from a drafter: judged by the `dflash` package, or refused."""

import json
import shutil

import pytest
import torch

from leadout.checkpoints.locate import locate
from leadout.cli.main import main
from leadout.errors import CheckpointError
from leadout.models.describe import describe_lone_drafter
from support import judges, mock_hub, tiny
from support.rig import KERNELS, Rig, relative_error

TOKENS = tiny.random_tokens(3 * judges.DRAFT_WINDOW)
FULL, SLIDING = ["full_attention"] * 2, ["sliding_attention"] * 2
MIXED = ["sliding_attention", "full_attention"]
WINDOW = {"swa_window_size": judges.DRAFT_WINDOW}


@pytest.fixture
def assert_drafts_as(tiny_model, tmp_path, capsys):
    """Checks the folder, the doctor's opinion of it, and its export."""

    def check(judge, scale=1):
        model, folder, exported = tiny_model("qwen3"), judge.folder, tmp_path / "d.gguf"
        with torch.no_grad():
            expected = scale * judge.logits(tiny.judge(model), TOKENS, 5)
        assert main(["doctor", str(model), "--drafter", str(folder)]) == 0, capsys.readouterr()
        assert main(["gguf", "export", str(folder), str(exported)]) == 0
        mended = tmp_path / "mended.gguf"
        assert main(["gguf", "repair", str(exported), str(mended), "--config", str(folder)]) == 0
        assert mended.read_bytes() == exported.read_bytes()
        for drafter, backend, cache_dtype, tolerance in (
            (folder, "reference", torch.float32, 1e-4),
            (folder, KERNELS[0], torch.bfloat16, 0.005),
            (exported, "reference", torch.float32, 0.01),
        ):
            rig = Rig(model, backend, drafter=drafter, cache_dtype=cache_dtype)
            rig.logits(TOKENS)
            assert relative_error(rig.draft(5, len(TOKENS), judges.BLOCK - 1), expected) < tolerance

    return check


def to_speculators(folder, **changes):
    """The keys that speculators 0.9 saves."""
    layers = json.loads((folder / "config.json").read_text())
    for key in ("architectures", "dflash_config", "num_target_layers", "is_causal"):
        layers.pop(key, None)
    config = {
        "architectures": ["DFlashSpeculator"],
        "speculators_model_type": "dflash",
        "speculators_config": {"algorithm": "dflash"},
        "transformer_layer_config": layers | {"model_type": "llama"},
        "aux_hidden_state_layer_ids": [tap + 1 for tap in judges.TAPS],
        "block_size": judges.BLOCK,
        "draft_vocab_size": tiny.VOCAB,
        "mask_token_id": tiny.MASK,
        "sample_from_anchor": False,
        "target_hidden_size": None,
    }
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("layer_types", "own", "meant_types", "meant_causal"),
    [
        (None, {"use_swa": True}, SLIDING, False),
        (FULL, {"use_swa": True}, SLIDING, False),
        (FULL, {"use_swa": True, "causal": True}, SLIDING, True),
        (MIXED, {"use_swa": True}, MIXED, None),
        (SLIDING, {}, SLIDING, True),
        (FULL, {"use_swa": False}, FULL, False),
    ],
)
def test_windows(tmp_path, assert_drafts_as, layer_types, own, meant_types, meant_causal):
    causal = {} if meant_causal is None else {"is_causal": meant_causal}
    judge = judges.GenericDrafter(tmp_path / "d", meant_types, **causal)
    tiny.edit_config(
        judge.folder,
        layer_types=layer_types,
        is_causal=None,
        use_sliding_window=False,
        sliding_window=4096,
        dflash_config=judges.DFLASH | WINDOW | own,
    )
    assert_drafts_as(judge)


def test_logit_scale_and_settings_at_their_defaults(tmp_path, assert_drafts_as):
    judge = judges.GenericDrafter(tmp_path / "d")
    own = judges.DFLASH | {"attention_value_scale": 1.0, "sample_from_anchor": False}
    tiny.edit_config(judge.folder, logit_scale=0.5, is_neox_style=True, dflash_config=own)
    assert_drafts_as(judge, 0.5)


@pytest.mark.parametrize("non_causal", [None, False, True])
def test_the_speculators_format(tmp_path, assert_drafts_as, non_causal):
    causal = {} if non_causal is False else {"is_causal": False}
    judge = judges.GenericDrafter(tmp_path / "d", MIXED, **causal)
    to_speculators(judge.folder, sliding_window_non_causal=non_causal)
    assert_drafts_as(judge)


@pytest.fixture
def assert_refused(tiny_model, tmp_path, capsys):
    def check(folder, name):
        with pytest.raises(CheckpointError, match=f"{name}.*; "):
            Rig(tiny_model(), drafter=folder)
        for words in (
            ["doctor", tiny_model(), "--drafter", folder],
            ["gguf", "export", folder, tmp_path / "d.gguf"],
        ):
            assert main(list(map(str, words))) != 0
            assert name in "".join(capsys.readouterr()).replace(str(tmp_path), "")

    return check


@pytest.fixture(params=["laguna", "generic"])
def folder(request, tiny_drafters, tmp_path):
    return shutil.copytree(tiny_drafters[request.param].folder, tmp_path / "d")


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sample_from_anchor", True),
        ("attention_value_scale", 0.612),
        ("is_neox_style", False),
        ("attention_sink_bias", True),
        ("use_aux_hidden_state", False),
    ],
)
def test_settings_that_are_refused(folder, assert_refused, key, value, nested):
    changes = {"dflash_config": judges.DFLASH | {key: value}} if nested else {key: value}
    tiny.edit_config(folder, **changes)
    assert_refused(folder, key)


@pytest.mark.parametrize(
    ("kind", "changes", "name"),
    [
        ("laguna", {"swa_window_size": 8}, "swa_window_size"),
        ("generic", {"use_swa": True, "layer_types": FULL, "sliding_window": None}, "use_swa"),
        ("generic", {"logit_scale": 2, "output_multiplier": 3}, "logit_scale"),
    ],
)
def test_settings_that_conflict(tiny_drafters, tmp_path, assert_refused, kind, changes, name):
    folder = shutil.copytree(tiny_drafters[kind].folder, tmp_path / "d")
    tiny.edit_config(folder, **changes)
    assert_refused(folder, name)


@pytest.mark.parametrize(
    "change",
    [
        {"speculators_model_type": "eagle3"},
        {"sample_from_anchor": True},
        {"transformer_layer_config": None},
        {"aux_hidden_state_layer_ids": None},
    ],
)
def test_speculators_that_are_refused(tiny_drafters, tmp_path, assert_refused, change):
    folder = shutil.copytree(tiny_drafters["generic"].folder, tmp_path / "d")
    to_speculators(folder, **change)
    assert_refused(folder, *change)


def test_a_mask_embedding_is_refused_unread(folder, assert_refused, monkeypatch, tmp_path):
    (folder / "mask_embedding.pt").write_text("Loading this would fail in another way.")
    assert_refused(folder, "mask_embedding.pt")
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as hub:
        hub.folders["tiny/drafter"] = folder
        for hub.outage in (None, "drop"):
            with pytest.raises(CheckpointError, match="pickles are never loaded"):
                describe_lone_drafter(locate("tiny/drafter"))
        assert not hub.downloads
