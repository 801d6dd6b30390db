"""How closely a quantized model, run as it would be served, follows the exact one."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from tutelage.backends.runner import HEAD_ROWS
from tutelage.batch import Example, pack
from tutelage.console import count
from tutelage.engine.engine import Engine
from tutelage.evals.intervals import Estimate, ratio
from tutelage.models.packed import hidden_at_targets
from tutelage.models.transformer import Transformer


@dataclass(frozen=True)
class QuantizationReport:
    quant: str
    float_bytes: int  # of the original, in 16 bits
    tokens: int
    on_users_text: bool
    kl: Estimate  # KL(original || quantized), in nats a token
    same_top: Estimate
    bytes: int

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        size = f"Size: {self.bytes / 1e6:,.1f} MB in {self.quant}, from {self.float_bytes / 1e6:,.1f} MB in 16 bits."
        text = f"{count(self.tokens, 'token')} of {'your' if self.on_users_text else 'its own'} text"
        return (
            f"{size}\nKL from the original: {self.kl.value:.4f} nats a token.\n"
            f"Same top token: {self.same_top.value:.1%}.\n"
            f"Measured on {text}{' that calibration did not see' * (self.quant == 'int4')}."
        )


@torch.no_grad()
def evaluate_quantization(
    exact: Transformer, small: Transformer, texts: list[list[int]], quant: str, of_user: bool, size: int
) -> QuantizationReport:
    engine, divergences, agreements = Engine(small), [], []
    for tokens in texts:
        hidden = hidden_at_targets(exact, pack([Example(tokens, list(range(1, len(tokens))))]))
        expected = (row for rows in hidden.split(HEAD_ROWS) for row in exact.logits(rows).log_softmax(-1).numpy())
        actual = (torch.from_numpy(logits).log_softmax(-1).numpy() for logits in engine.logits(tokens[:-1]))
        pairs = zip(actual, expected, strict=True)
        each = [((np.exp(p) * (p - q)).sum(dtype=np.float64), p.argmax() == q.argmax()) for q, p in pairs]
        divergences.append(float(sum(kl for kl, _ in each)))
        agreements.append(int(sum(same for _, same in each)))
    counts, float_size = [len(tokens) - 1 for tokens in texts], 2 * sum(weight.numel() for weight in exact.parameters())
    kl, same_top = ratio(divergences, counts), ratio(agreements, counts)
    return QuantizationReport(quant, float_size, sum(counts), of_user, kl, same_top, size)
