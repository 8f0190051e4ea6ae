"""Before its first step, a shallow drafter already knows where to look."""

import pytest
import torch

from leadout.checkpoints.locate import locate
from leadout.models.describe import describe_drafter, describe_model
from leadout.tools.convert.destination import Destination
from leadout.tools.train import initialization
from leadout.tools.train.initialization import DrafterShape, new_drafter
from leadout.tools.train.statistics import ReplyStatistics
from leadout.tools.train.student import Example, Student
from leadout.tools.train.workspace import RecordedReply, Workspace

ROWS, ANCHOR = 2000, 40


def share_of_the_last_features(target, folder):
    """Of the last three rows, in what moves the first draft token's logits."""
    generator, width = torch.Generator().manual_seed(0), target.hidden_size
    common = torch.randn(2, width, generator=generator)
    features = (common + torch.randn(ROWS, 2, width, generator=generator)) * torch.tensor(
        [[1], [30]]
    )
    tokens = torch.randint(5, 25, [ROWS], generator=generator)
    statistics = ReplyStatistics(tokens.bincount(minlength=target.vocab_size), 64, tokens, features)
    shape = DrafterShape(layers=1, block_size=4, draft_vocab_size=target.vocab_size)
    folder.mkdir()
    workspace = Workspace(Destination(folder, []))
    workspace.write_start(*new_drafter(target, shape, statistics))
    layout = describe_drafter(locate(str(workspace.folder)), target)
    student = Student(layout, target, statistics.tap_sizes, torch.device("cpu"))

    context = features[:ANCHOR].flatten(1).requires_grad_()
    reply = RecordedReply(0, tokens[: ANCHOR + 4], context, 1)
    student.drafts([Example(reply, torch.tensor([ANCHOR]))], 3).logits[0, 0].max().backward()
    sizes = context.grad.square().sum(1)
    return float(sizes[-3:].sum() / sizes.sum())


@pytest.mark.parametrize("family", ["laguna", "qwen3"])
def test_a_mask_attends_to_the_last_features(tiny_model, tmp_path, monkeypatch, family):
    target = describe_model(locate(str(tiny_model(family))))
    assert share_of_the_last_features(target, tmp_path / "new") > 0.5
    monkeypatch.setattr(initialization, "head_start", lambda *_: {})
    assert share_of_the_last_features(target, tmp_path / "random") < 0.2
