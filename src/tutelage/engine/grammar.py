"""Constrained decoding: a grammar of JSON and tool calls, and the tokens that it allows next, by llguidance."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tutelage.errors import SchemaError
from tutelage.text.calls import CallFormat
from tutelage.text.chat import ChatEncoder
from tutelage.text.messages import Tool
from tutelage.text.quotes import MAX_QUOTED, with_quoting
from tutelage.text.record_grammar import record_rules
from tutelage.text.schema_grammar import ANY_TEXT, json_rule, literal, schema_rules
from tutelage.text.schemas import Schema
from tutelage.text.thoughts import Thought

MAX_CALLS = 16  # in one answer: a small model may otherwise repeat a call until the context ends
_LIMITS = LLParserLimits(verbose_errors=False)


@dataclass(frozen=True)
class OutputSpec:
    """What an answer may be: free text, JSON that fits `schema`, or calls to `tools` (a schema for each name)."""

    schema: Schema | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)
    must_call: bool = False
    parallel: bool = True
    lenient: frozenset[str] = frozenset()  # tools whose schemas may hold keywords that cannot be enforced
    thought: Thought | None = None  # an unconstrained thought before the answer
    choices: Sequence[str] = ()  # the only answers, in place of all that
    quoting: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by tool: arguments that may only quote `text`
    text: str = ""

    @classmethod
    def calling(cls, tools: Iterable[Tool], must_call: bool = False, parallel: bool = True) -> Self:
        """An answer that may call these tools. A schema is enforced whole only if it is strict, or a call is forced."""
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        schemas = {name: function.get("parameters", {"properties": {}}) for name, function in functions.items()}
        lenient = frozenset(name for name in functions if not (must_call or functions[name].get("strict")))
        return cls(None, schemas, must_call, parallel, lenient)


class Constraint:
    """Follows one answer through a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def bitmask(self, vocab_size: int) -> np.ndarray:
        """Which tokens may come next: a bit for each, the lowest first."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _unenforceable(self._matcher.get_error())
        return bits[: -(-vocab_size // 8)]

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return self._matcher.compute_ff_tokens()

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    """Compiles output specs for one model."""

    def __init__(self, encoder: ChatEncoder, vocab_size: int) -> None:
        self._encoder, self._size, tokenizer = encoder, vocab_size, encoder.tokenizer
        markers = map(tokenizer.spelling, encoder.thought_tokens or ())
        hidden = {*tokenizer.special, *markers} - encoder.call_markers
        hidden_ids = {tokenizer.added[spelling] for spelling in hidden}
        guard, stops = tokenizer.guard(hidden), sorted(encoder.stop_ids)

        class Vocabulary:
            eos_token_id, bos_token_id = stops[0], None
            tokens = [tokenizer.bytes_of(token) for token in range(vocab_size)]  # noqa: RUF012
            special_token_ids = sorted(token for token in {*hidden_ids, *stops} if token < vocab_size)

            def __call__(self, text: str) -> list[int]:
                return tokenizer.ids_within(guard(text))

        self._tokenizer = LLTokenizer(TokenizerWrapper(Vocabulary()), eos_token=stops)

    def compile(self, spec: OutputSpec) -> Constraint:
        spec = replace(spec, tools={name: schema | {"type": "object"} for name, schema in spec.tools.items()})
        checks = [json_rule(schema, name in spec.lenient) for name, schema in spec.tools.items()]
        for check in checks + ([] if spec.schema is None else [json_rule(spec.schema, lenient=False)]):
            if error := LLMatcher.validate_grammar(f"start: {check}", limits=_LIMITS):
                raise _unenforceable(error)
        rules = _rules(spec, self._encoder.call_format, self._encoder.spaces_answers)
        if spec.thought:
            rules |= {"answer": rules["start"]} | self._thought(spec.thought)
        return self._compiled(rules)

    def record(self, quoting: Sequence[str], text: str) -> Constraint:
        """A JSON object whose `quoting` fields quote `text`."""
        rules = record_rules(quoting, text)
        return self._compiled(rules | {"start": '" "? ' * self._encoder.spaces_answers + rules["start"]})

    def _thought(self, thought: Thought) -> dict[str, str]:
        form, tokens = self._encoder.thought_format, self._encoder.thought_tokens
        assert form
        gap = f" {literal(form.gap)}" if form.gap else ""
        if tokens:
            start = f"(<[{tokens[0]}]> thought)?" if thought == "optional" else "thought"
            return {"start": f"{start} answer", "thought": f"{ANY_TEXT} <[{tokens[1]}]>{gap}"}
        if thought == "opened":
            return {"start": f"thought{gap} answer", "thought[lazy]": f"{ANY_TEXT} {literal(form.end)}"}
        begun = rf"/\s*/ {literal(form.start)} {ANY_TEXT}"  # the answer itself must not start like a thought
        rules = {"start": f"(thought{gap})? answer", "thought[lazy]": f"{begun} {literal(form.end)}"}
        return rules | {"WORDS": f"{ANY_TEXT} & ~({begun})"}

    def _compiled(self, rules: dict[str, str]) -> Constraint:
        grammar = "\n".join(f"{name}: {body}" for name, body in rules.items())
        constraint = Constraint(LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS))
        constraint.bitmask(self._size)  # raises for a schema that did not compile
        return constraint


def _unenforceable(error: str) -> SchemaError:
    reason = error.partition("\n")[0].rpartition("compile JSON schema: ")[2]
    return SchemaError(f"The schema cannot be enforced: {reason}")


def _rules(spec: OutputSpec, form: CallFormat, spaced: bool) -> dict[str, str]:
    """A Lark grammar, rule by rule."""
    if spec.choices:
        return {"start": f"{'" "? ' * spaced}({' | '.join(map(literal, spec.choices))})"}
    free = not (spec.must_call or spec.schema is not None)
    rules = {"WORDS": ANY_TEXT}
    answers, later, triggers = [], [], list(dict.fromkeys(map(form.trigger, spec.tools)))
    copies = len(spec.quoting.keys() & spec.tools) * (2 if form.syntax == "python" else 1)  # of the text, in the rules
    quoting = spec.quoting if copies * len(spec.text) <= MAX_QUOTED else {}
    for number, (name, declared) in enumerate(spec.tools.items()):
        schema = with_quoting(declared, quoting.get(name, ()), spec.text)
        rules |= schema_rules(f"arguments{number}", form.syntax, schema, name in spec.lenient)
        start, trigger = literal(form.start(name)), form.trigger(name)
        if free:  # a lazy lexeme ends the words at the first trigger
            rules[f"words{triggers.index(trigger)}[lazy]"] = f"WORDS {literal(trigger)}"
            start = f"words{triggers.index(trigger)} {literal(form.start(name).partition(trigger)[2])}"
        answers.append(f"{start} arguments{number} more")
        later.append(f"{literal(name + form.middle)} arguments{number}")
    if spec.tools:
        rules["more"] = literal(form.closing)
        if spec.parallel and form.separator is not None:
            # Any text may follow a call, and ends the answer. If only another call or the end token were allowed, a
            # model that was not tuned for tools would keep calling.
            separator = literal(form.separator)
            rules["LAST"] = f"({rules['more']} {ANY_TEXT}) & ~({separator} {ANY_TEXT})"
            rules["more"] = f"({separator} ({' | '.join(later)})){{0,{MAX_CALLS - 1}}} LAST"
    if not spec.must_call:
        rules |= {"plain": "WORDS"} if spec.schema is None else schema_rules("plain", "json", spec.schema, False)
        answers.append("plain")
    space = '" "? ' if spaced and not free else ""
    return {"start": f"{space}({' | '.join(answers)})"} | rules
