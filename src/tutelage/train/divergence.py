"""The loss of distillation (Hinton et al., 2015), without ever holding a batch's logits.

A teacher is given by its last hidden states and its head. They are tens of times smaller than its logits, and exact.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tutelage.backends.kernels import matmul
from tutelage.models.linear import LMHead
from tutelage.train.logprobs import most_logits

MIN_ROWS = 64  # with fewer, reading the head's matrix costs more than multiplying by it


@dataclass(frozen=True)
class Divergence:
    """(1 - hard) T^2 KL(teacher || student) + hard * -log student(target), with both softened by T in the KL.

    `reverse` takes KL(student || teacher), which is mode-seeking.
    """

    teacher_head: LMHead  # with no rows of padding
    temperature: float = 1.0
    hard: float = 0.0
    reverse: bool = False

    def __call__(self, hidden: Tensor, head: LMHead, teacher_hidden: Tensor, targets: Tensor) -> Tensor:
        """The sum over the targets."""
        matrix = head.matrix[: len(self.teacher_head.matrix)]
        # Gemma 3's text models have no row for the tokenizer's last token, which stands for an image.
        loss = replace(self, teacher_head=self.teacher_head._replace(matrix=self.teacher_head.matrix[: len(matrix)]))
        matrix = matrix if torch.is_grad_enabled() else matrix.detach()  # or its gradient would be computed anyway
        return _Chunked.apply(hidden, matrix, head.cap, teacher_hidden, targets, loss)

    def of_logits(self, logits: Tensor, teacher_hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, and its gradient with respect to the logits [N, V]."""
        temperature, soft = self.temperature, 1 - self.hard
        theirs = self.teacher_head.logits(teacher_hidden.to(self.teacher_head.matrix.dtype)).div_(temperature)
        log_p, log_q = (x.log_softmax(1, dtype=torch.float32) for x in (theirs, logits / temperature))
        q, gap = log_q.exp(), log_q.sub_(log_p)
        if self.reverse:
            kl = torch.linalg.vecdot(q, gap)
            grad_logits = gap.sub_(kl[:, None]).mul_(q)
        else:
            kl = -torch.linalg.vecdot(p := log_p.exp_(), gap)
            grad_logits = q.sub_(p)
        loss, grad_logits = soft * temperature**2 * kl.sum(), grad_logits.mul_(soft * temperature)
        if self.hard:
            at, own = targets[:, None], logits.log_softmax(1, dtype=torch.float32)
            loss -= self.hard * own.gather(1, at).sum()
            grad_logits.add_(own.exp_(), alpha=self.hard)
            grad_logits.scatter_add_(1, at, grad_logits.new_full(at.shape, -self.hard))
        return loss, grad_logits


class _Chunked(torch.autograd.Function):
    """The loss is a scalar, so the forward pass can compute its gradients from each chunk's logits and drop them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, cap: float | None, teacher: Tensor, targets: Tensor, loss: Divergence
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        grad_head = torch.zeros_like(head) if ctx.needs_input_grad[1] else None
        size = max(MIN_ROWS, most_logits(hidden) // len(head))
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            logits = LMHead(head, cap).logits(hidden[rows])
            part, grad_logits = loss.of_logits(logits, teacher[rows], targets[rows])
            total, grad_logits = total + part, LMHead(head, cap).before_cap(grad_logits, logits)
            if grad_hidden is not None:
                grad_hidden[rows] = matmul(grad_logits, head)
            if grad_head is not None:
                matmul(grad_logits.T, hidden[rows], onto=grad_head)
        ctx.gradients = grad_hidden, grad_head
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved * grad for saved in ctx.gradients), *[None] * 4
