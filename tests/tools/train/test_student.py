"""What is trained is what is served."""

from dataclasses import replace

import pytest
import torch

from leadout.checkpoints.locate import locate
from leadout.models.describe import describe_drafter, describe_model
from leadout.speculation.fingerprint import FINGERPRINT_KEY, fingerprint, mismatch
from leadout.tools.train.student import Example, Student
from leadout.tools.train.workspace import RecordedReply
from support import judges, tiny
from support.rig import relative_error


@pytest.mark.parametrize("kind", ["laguna", "generic", "dflash2"])
@torch.no_grad()
def test_many_blocks_in_one_pass_equal_the_references_drafts(tiny_model, tiny_drafters, kind):
    folder, drafter = tiny_model("granitemoe" if kind == "laguna" else "qwen3"), tiny_drafters[kind]
    judge, target = tiny.judge(folder), describe_model(locate(str(folder)))
    source = locate(str(drafter.folder))
    sizes = torch.tensor([0.25, 8.0])
    student = Student(describe_drafter(source, target), target, sizes, torch.device("cpu"))
    texts, examples = [tiny.random_tokens(70, seed) for seed in range(2)], []
    for tokens, anchors in zip(texts, ([1, 2, 30, 69], [45, 46]), strict=True):
        features = torch.cat(judges.target_features(judge, tokens[:-1]), -1)
        examples.append(
            Example(RecordedReply(0, torch.tensor(tokens), features, 1), torch.tensor(anchors))
        )

    expected = [
        drafter.logits(judge, tokens[:anchor], tokens[anchor])
        for tokens, example in zip(texts, examples, strict=True)
        for anchor in example.anchors.tolist()
    ]
    drafts = student.drafts(examples, 7)
    assert relative_error(drafts.logits, torch.stack(expected)) < 1e-4
    if kind == "dflash2":
        path = drafter.path(judge, texts[0][:30], texts[0][30])
        reply = replace(examples[0].reply, tokens=torch.tensor(texts[0][:31] + path))
        columns, scores = student.drafts([Example(reply, torch.tensor([30]))], 7).selection
        assert columns[0, range(7), scores[0].argmax(1)].tolist() == path

    taught = judge(torch.tensor(texts[1:])).logits[0, 45:48].softmax(-1)
    assert torch.allclose(student.soft_labels(examples, 3, drafts.tokens)[4], taught, atol=1e-4)
    assert drafts.labels[4].tolist() == texts[1][46:53]
    stored = {name: each.read().bfloat16() for name, each in source.headers().items()}
    assert stored.keys() == student.tensors().keys()
    assert all(torch.equal(stored[name], each) for name, each in student.tensors().items())


def test_a_reduced_head_gains_the_tokens_before_each_anchor(tiny_model, tiny_drafters):
    target = describe_model(locate(str(tiny_model("qwen3"))))
    layout = describe_drafter(locate(str(tiny_drafters["generic"].folder)), target)
    tokens, features = torch.tensor([5, 270, 6, 7, 280, 8, 285, 9]), torch.randn(7, 128)
    examples = [Example(RecordedReply(0, tokens, features, 1), torch.tensor([3, 4]))]
    whole, reduced = (
        Student(each, target, torch.ones(2), torch.device("cpu")).drafts(examples, 7)
        for each in (layout, replace(layout, head=target.head.rows(0, 256)))
    )
    assert reduced.tokens.tolist() == [*range(256), 270, 280]
    expected = whole.logits[..., reduced.tokens]
    expected[0, :, -1] = -1e4
    assert torch.allclose(reduced.logits, expected, atol=1e-4)


def test_the_fingerprint_survives_rounding_and_not_fine_tuning(tmp_path):
    def layout(name, edit=lambda _: None, **options):
        folder = tiny.write_model(tmp_path / name, "llama", **options)
        tiny.edit_tensors(folder, edit)
        return describe_model(locate(str(folder)))

    config = {FINGERPRINT_KEY: fingerprint(layout("own"))}
    assert mismatch(config, layout("wide", dtype=torch.float32)) is None
    tuned = layout("tuned", lambda tensors: tensors["model.norm.weight"].mul_(1.01))
    assert "norms differ" in mismatch(config, tuned)
    assert mismatch({}, tuned) is None
    assert "damaged" in mismatch({FINGERPRINT_KEY: {"version": 1, "embedding_sample": [1]}}, tuned)
