"""The copy of the policy that generates rollouts."""

from collections.abc import Sequence
from dataclasses import replace

from tutelage.distributed.placement import Placement
from tutelage.engine.engine import Engine
from tutelage.engine.sampling import SamplingParams
from tutelage.models.linear import DenseLinear
from tutelage.models.quant.rounding import ServingCopy, quantize_linear, quantize_vocabulary
from tutelage.models.transformer import Transformer
from tutelage.options import TrainOptions
from tutelage.rl.rollouts import Prompt, Rollout, own_slice, roll_out
from tutelage.rl.toolbox import Toolbox
from tutelage.text.chat import ChatEncoder
from tutelage.train.memory import rollout_cache_bytes


class Actor:
    def __init__(
        self, placement: Placement, options: TrainOptions, *, int8: bool, toolbox: Toolbox | None = None
    ) -> None:
        self._model, self._int8, self._placement = placement.model, int8, placement
        self._copy = ServingCopy(placement.model) if int8 and not placement.is_sharded else None
        self._step, self._cache_bytes = 0, rollout_cache_bytes(options)
        self._toolbox, self._max_length = toolbox, options.max_length if toolbox else None
        self._engine: Engine | None = None

    def at(self, step: int) -> Transformer:
        """The weights after this many steps. If they are sharded, every rank must call this to gather them."""
        if self._placement.is_sharded and self._int8:
            return quantize_vocabulary(self._placement.gathered(quantize_linear))
        if self._placement.is_sharded:
            return self._placement.gathered(lambda matrix: DenseLinear(matrix.dense(), matrix.bias))
        if self._copy and self._step != step:
            self._copy.refresh()
            self._step = step
        return self._copy.model if self._copy else self._model.eval()

    def _engine_at(self, step: int) -> Engine:
        """A GPU's engine is kept, with its graphs. On a CPU a new one costs little, and training needs its memory."""
        model = self.at(step)
        if self._engine:
            self._engine.refresh()
            return self._engine
        engine = Engine(model, self._cache_bytes)
        self._engine = engine if engine.refreshes and model is self._model else None
        return engine

    def answer(
        self, step: int, encoder: ChatEncoder, prompts: Sequence[Prompt], limit: int, sampling: SamplingParams
    ) -> list[Rollout]:
        """Each replica takes a slice of the prompts. An episode's state stays on the replica that played it."""
        engine, share = self._engine_at(step), own_slice(self._placement, len(prompts))
        own = roll_out(engine, encoder, prompts[share], limit, sampling, share.start, self._toolbox, self._max_length)
        sent = [(rollout.example, replace(rollout.episode, state=None)) for rollout in own]
        played = [each for part in self._placement.collect(sent) for each in part]
        rollouts = [Rollout(row, *each) for each, (row, _) in zip(played, prompts, strict=True)]
        rollouts[share] = own
        return rollouts
