"""A model's forward pass over a packed batch."""

from dataclasses import replace

import torch
from torch import Tensor

from tutelage.backends.attention import Attend
from tutelage.batch import Batch, pack
from tutelage.config import ModelConfig
from tutelage.models.transformer import Transformer
from tutelage.ops import LONG_ROPE
from tutelage.ops import attention as attention  # public: the manual imports it from here


def attention_for(model: Transformer, batch: Batch) -> Attend:
    return model.backend.packed_attention(model.config, batch, model.norm.dtype)


def positioned(config: ModelConfig, batch: Batch) -> Batch:
    """Apply LongRoPE. A row longer than `long_rope_after` has other frequencies throughout, so it shares no prefix."""
    limit = config.long_rope_after
    if not limit or not limit <= batch.positions.max() < LONG_ROPE:
        return batch
    batch = replace(pack(batch.items, share=False, device=batch.tokens.device), options=batch.options)
    rows = batch.positions.split([segment.stop - segment.start for segment in batch.segments])
    return replace(batch, positions=torch.cat([row + LONG_ROPE * (len(row) > limit) for row in rows]))


def hidden_states(model: Transformer, batch: Batch) -> Tensor:
    """[T, D], for a batch that has been `positioned`."""
    hidden = model(batch.tokens, batch.positions, attention_for(model, batch), batch.options)
    count_loads(model, batch)
    return hidden


def hidden_at_targets(model: Transformer, batch: Batch) -> Tensor:
    """The hidden state [N, D] that predicts each of the batch's targets."""
    batch = positioned(model.config, batch)
    return hidden_states(model, batch).index_select(0, batch.sources)


def count_loads(model: Transformer, batch: Batch) -> None:
    for router in model.routers:
        router.count(batch.rows)


def target_scores(model: Transformer, batch: Batch) -> Tensor:
    """What a scalar head makes of the tokens before each target: [N], in fp32."""
    return model.head(hidden_at_targets(model, batch).float()).squeeze(-1)
