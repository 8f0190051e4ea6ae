"""The second part of a run: optimising, on a schedule that follows the clock."""

import logging
import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from leadout.errors import LeadoutError
from leadout.tools.train.scoring import loss_and_hits, tokens_per_round
from leadout.tools.train.student import Example, Student
from leadout.tools.train.workspace import Workspace

log = logging.getLogger(__name__)

# At a width of 1,024. It goes with the inverse root of the width.
_LEARNING_RATE = 8e-4
_WARM_UP = 0.04
_REPLIES_A_STEP = 8
# A causal drafter learns only as far ahead as this share of its blocks is right, and one further.
_USEFUL_HITS = 0.05
_LEAST_DEPTH = 3
_HITS_MEMORY = 20
_REPORTS = 10
_SAVE_SECONDS = 60


class Trainer:
    def __init__(
        self, student: Student, workspace: Workspace, held_out: int, clock: Callable[[], float]
    ) -> None:
        """Replies with numbers under `held_out` are never trained on."""
        self._student, self._workspace, self._clock = student, workspace, clock
        numbers = workspace.reply_numbers()
        self._held_out = [number for number in numbers if number < held_out]
        self._numbers = [number for number in numbers if number >= held_out]
        self._lengths = [len(workspace.read_reply(number).anchors) for number in self._numbers]
        if not self._held_out:
            raise LeadoutError("the model ends every held-out reply at once; give more prompts")
        self._most_depth = student.layout.block_size - 1
        self._rows_a_reply = 1024 if student.device.type == "cuda" else 96
        parameters = student.parameters
        self._optimizer = torch.optim.AdamW(
            [
                {"params": [each for each in parameters if each.ndim == 2], "weight_decay": 0.1},
                {"params": [each for each in parameters if each.ndim != 2], "weight_decay": 0.0},
            ],
            betas=(0.9, 0.98),
            fused=True,
        )
        self._peak_rate = _LEARNING_RATE * (1024 / student.layout.fuse.shape[0]) ** 0.5
        self.steps = 0
        self._hits = torch.zeros(self._most_depth)
        # On the run's clock: when training began, and when it was last saved.
        self._began = self.saved_at = clock()

    @property
    def tokens(self) -> int:
        return sum(self._lengths)

    @property
    def depth(self) -> int:
        """How many tokens a block is trained for."""
        useful = int((self._hits >= _USEFUL_HITS).sum())
        adapted = max(useful + 1, _LEAST_DEPTH) if self._student.causal else self._most_depth
        return min(adapted, self._most_depth)

    def measure(self, depth: int) -> float:
        with self._student.precision():
            replies = map(self._workspace.read_reply, self._held_out)
            return tokens_per_round(self._student, replies, depth)

    def train(self, until: float, least: float) -> None:
        """It takes `least` seconds even if that is past `until`."""
        if (span := until - self._began) < least:
            log.warning("Loading and the first replies took long, so the run exceeds --minutes.")
            span = least
        done = reported = (self._clock() - self._began) / span
        next_save = self._clock() + _SAVE_SECONDS
        while done < 1 or not self.steps:
            share = min(done, 1 - _WARM_UP)
            loss = self._step(min((done + 1e-3) / _WARM_UP, 1, (1 - share) / 0.6))
            now = self._clock()
            done = (now - self._began) / span
            if now >= next_save:
                self._save(now)
                # A large drafter takes long to save, so it is saved less often.
                next_save = now + max(_SAVE_SECONDS, 30 * (self._clock() - now))
            if done < 1 and int(done * _REPORTS) > int(reported * _REPORTS):
                reported = done
                log.info(
                    "Training: %.0f%%, step %d, loss %.2f, held out %.2f tokens a round",
                    100 * done,
                    self.steps,
                    loss,
                    self.measure(self.depth),
                )

    def restore(self) -> None:
        state = self._workspace.read_state()
        self._began, self.saved_at, steps = state["progress"].tolist()
        self.steps, self._hits = int(steps), state["hits"].clone()
        for index, parameter in enumerate(self._student.parameters):
            parameter.data.copy_(state[f"{index}.weight"])
            self._optimizer.state[parameter] = {
                name: state[f"{index}.{name}"].to(parameter.device, copy=True)
                for name in ("step", "exp_avg", "exp_avg_sq")
            }

    def _save(self, now: float) -> None:
        progress = torch.tensor([self._began, now, self.steps], dtype=torch.float64)
        state: dict[str, Tensor] = {"progress": progress, "hits": self._hits}
        for index, parameter in enumerate(self._student.parameters):
            moments = {"weight": parameter, **self._optimizer.state[parameter]}
            state |= {f"{index}.{name}": values for name, values in moments.items()}
        self._workspace.write_state(state)

    def _step(self, rate_share: float) -> float:
        depth = self.depth
        with self._student.precision():
            loss, hits = loss_and_hits(self._student, self._examples(depth), depth)
        if not loss.isfinite():
            raise LeadoutError("the loss is not finite; the weights may be damaged")
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(self._student.parameters, 1.0)
        for group in self._optimizer.param_groups:
            group["lr"] = self._peak_rate * rate_share
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.steps += 1
        seen = torch.nn.functional.pad(hits.cpu(), (0, self._most_depth - depth))
        self._hits.lerp_(seen, 1 / min(self.steps, _HITS_MEMORY))
        return loss.item()

    def _examples(self, depth: int) -> Sequence[Example]:
        """Anchors are half of one stretch of a reply, so they share context and soft labels."""
        chance, examples = random.Random(self.steps), []
        count = max(self._rows_a_reply // (depth + 1), 1)
        for number in chance.choices(self._numbers, self._lengths, k=_REPLIES_A_STEP):
            reply = self._workspace.read_reply(number)
            # Stretches are cut at the ends, so that the first and last tokens get their share.
            middle = chance.randrange(len(reply.anchors))
            stretch = reply.anchors[max(middle - count, 0) : middle + count]
            anchors = sorted(chance.sample(stretch, min(count, len(stretch))))
            examples.append(Example(reply, torch.tensor(anchors)))
        return examples
