"""Generation for many prompts at once: the offline path that evaluation, teachers and calibration share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files

from tutelage.engine.engine import Engine, Finish, Request
from tutelage.engine.grammar import Constraint
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.text.chat import ChatEncoder
from tutelage.text.stream import StreamDecoder

GREEDY = SamplingParams(temperature=0)


@dataclass
class Completion:
    sampler: Sampler
    decoder: StreamDecoder
    tokens: list[int] = field(default_factory=list)  # as they were sampled, the end token included
    text: str = ""  # without the thought, which the decoder keeps
    finish: Finish | None = None  # None if the prompt left no room for an answer


def generate(
    engine: Engine,
    encoder: ChatEncoder,
    prompts: Sequence[list[int]],
    max_tokens: int | Sequence[int],
    sampling: SamplingParams | Sequence[SamplingParams] = GREEDY,
    *,
    first_stream: int = 0,
    raw: bool = False,
    call_grammars: Mapping[int, Constraint] | None = None,
    ignore_eos: bool = False,
    constraints: Sequence[Constraint | None] | None = None,
) -> list[Completion]:
    """Complete each prompt on an idle engine, within what is left of the context. A model's defaults play no part.

    Prompts that share one `sampling` get consecutive random streams. A completion is read as a chat's next turn.
    If it is `raw`, no stop string ends it, and a base model's is plain text. One whose index is in `call_grammars`
    follows that grammar, and keeps the markers of tool calls in its text. Any other follows its one of `constraints`.
    """
    completions: dict[Request, Completion] = {}
    stop_ids, stops = frozenset() if ignore_eos else encoder.stop_ids, () if raw else encoder.stop_strings
    for i, prompt in enumerate(prompts):
        grammar = call_grammars.get(i) if call_grammars else None
        params, stream = (sampling, first_stream + i) if isinstance(sampling, SamplingParams) else (sampling[i], 0)
        sampler = Sampler(params, stream, grammar or (constraints[i] if constraints else None))
        sampler.observe(prompt)
        limit = max_tokens if isinstance(max_tokens, int) else max_tokens[i]
        limit = limit if engine.shifts_context else min(limit, engine.max_seq_len - len(prompt))
        decoder = encoder.decoder(prompt, stops, encoder.call_markers if grammar else ())
        decoder = StreamDecoder(encoder.tokenizer) if raw and not encoder.template else decoder
        completions[request := Request(prompt, sampler, limit, stop_ids)] = Completion(sampler, decoder)
        if limit > 0:
            engine.add(request)
    while engine.busy:
        for output in engine.step():
            if (own := completions[output.request]).finish:  # a stop string came earlier in this step
                continue
            if output.request.failure:
                raise output.request.failure
            own.tokens.append(output.token)
            own.text += "" if output.finish == "stop" else own.decoder.push(output.token)
            own.text += own.decoder.finish() if output.finish else ""
            own.finish = "stop" if stops and own.decoder.stopped else output.finish
            if own.finish:
                engine.abort(output.request)
    return list(completions.values())


def general_prompts() -> list[str]:
    """Everyday questions that have nothing to do with any user's task."""
    return (files("tutelage") / "bundled/general_prompts.txt").read_text("utf-8").splitlines()
