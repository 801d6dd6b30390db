"""LLM as a judge (Zheng et al., 2023). It reads two models' answers in both orders, which cancels position bias."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tutelage.batch import Example
from tutelage.console import Reporter
from tutelage.data.rows import Row
from tutelage.engine.clients import Answer, EndpointClient, LocalClient, is_endpoint
from tutelage.engine.llm import LLM
from tutelage.errors import UserError
from tutelage.evals.intervals import wins
from tutelage.evals.report import EvalReport
from tutelage.evals.results import Output, Outputs, Sample
from tutelage.evals.runner import chunks, run_models, with_shots
from tutelage.formats.hub import Model, locate
from tutelage.options import EvalOptions
from tutelage.text.thoughts import THINK_TAGS, THOUGHT_TOKENS, answer_of

ANSWER_TOKENS, VERDICT_TOKENS = 256, 16
_QUESTION = """Compare two answers to a conversation. Judge how correct and helpful they are, not how long.

<conversation>
{conversation}
</conversation>
{reference}
<answer A>
{first}
</answer A>

<answer B>
{second}
</answer B>

Which answer is better? Reply with one letter, A or B."""


def evaluate_with_judge(
    model: Model, rows: list[Row], shots: list[Row], options: EvalOptions, reporter: Reporter
) -> EvalReport:
    assert options.judge and options.against
    name = options.judge
    judge = EndpointClient(name, options.judge_model, "--judge-model", reporter) if is_endpoint(name) else locate(name)

    def predict(llm: LLM, examples: Sequence[Row]) -> Outputs:
        limit, samples = options.max_tokens or llm.encoder.with_thinking_budget(ANSWER_TOKENS), []
        for chunk in chunks(len(rows), reporter, llm.engine):
            asked = [with_shots(row, examples) for row in rows[chunk]]
            for row, answer in zip(asked, LocalClient(llm).answer(asked, limit, 0, [0] * len(asked)), strict=True):
                samples.append(Sample(row.prompt[-1]["content"], row.expected or "", answer.text.strip()))
        return {i: Output(sample=sample, values={"won": 0.5}) for i, sample in enumerate(samples)}

    results = run_models(model, rows, options, reporter, predict, shots, with_drift=False)
    differing = {i: (s.answer, s.against or "") for i, s in results.samples().items() if s.answer != s.against}
    cases = [_case(rows[i], *order) for i, pair in differing.items() for order in (pair, (pair[1], pair[0]))]
    if isinstance(judge, EndpointClient):
        margins = _votes(judge, cases, reporter)
    else:
        margins = _log_odds(judge, cases, options, reporter)
    decided, split = results.new, 0
    for i in differing:
        first, second = next(margins), next(margins)
        if first is None or second is None:
            del decided[i]
        else:
            decided[i].values["won"], split = wins(first, second), split + (first * second > 0)
    if differing and not decided.keys() & set(differing):
        raise UserError("The judge gave no verdict: the cases are too long for it, or it did not answer A or B.")
    reason = (
        f"A tie counts half. The judge chose one letter in both orders on {split:,} of the {len(differing):,} rows "
        f"where the answers differ, and gave no verdict on {len(rows) - len(decided):,}."
    )
    return replace(EvalReport.of("judge", results), reason=reason)


def _case(row: Row, first: str, second: str) -> Row:
    conversation = "\n".join(f"{turn['role']}: {turn['content']}" for turn in row.prompt)
    reference = f"\n<a good answer>\n{row.expected}\n</a good answer>\n" if row.expected else ""
    text = _QUESTION.format(conversation=conversation, reference=reference, first=first, second=second)
    return Row(row.place, [{"role": "user", "content": text}], None, None, {})


def _votes(judge: EndpointClient, cases: list[Row], reporter: Reporter) -> Iterator[float | None]:
    """1 for A, -1 for B, or None for neither. A judge that turns out to be a reasoning model gets more tokens."""
    limit = VERDICT_TOKENS
    for chunk in chunks(len(cases), reporter):
        answers = list(judge.answer(cases[chunk], limit, 0, [0] * len(cases[chunk])))
        if limit == VERDICT_TOKENS and any(map(_is_still_thinking, answers)):
            limit += THOUGHT_TOKENS
            answers = list(judge.answer(cases[chunk], limit, 0, [0] * len(cases[chunk])))
        for answer in answers:
            letters = set() if _is_still_thinking(answer) else set(re.findall(r"\b[AB]\b", answer_of(answer.text)))
            yield {"A": 1.0, "B": -1.0}[letters.pop()] if len(letters) == 1 else None


def _is_still_thinking(answer: Answer) -> bool:
    text = answer_of(answer.text).strip()
    return text.startswith(THINK_TAGS.start) or (not text and bool(answer.thought or answer.text.strip()))


def _log_odds(model: Model, cases: list[Row], options: EvalOptions, reporter: Reporter) -> Iterator[float | None]:
    """log p(A) - log p(B). A small model nearly always writes A, but its margin still tells the answers apart."""
    judge = LLM(model, replace(options, thinking=None, draft=None), reporter)
    encoder = judge.encoder.with_thinking(False)  # so that the letter comes first
    for chunk in chunks(len(cases), reporter, judge.engine):
        examples = []
        for case in cases[chunk]:
            prompt = encoder.prompt(case.messages)
            letters = encoder.endings(encoder.prompt_text(case.messages), list("AB"))
            fits = len(prompt) + max(map(len, letters)) <= judge.engine.max_seq_len
            examples += [Example(prompt + end, list(range(len(prompt), len(prompt + end))) * fits) for end in letters]
        scores = judge.engine.score(examples)
        yield from (sum(a) - sum(b) if a else None for a, b in zip(scores[::2], scores[1::2], strict=True))
