"""The one loop that plays episodes: the model writes a turn, its calls are run, and it goes on from their results.

An episode's tokens only ever grow. A turn stays as it was sampled, even where the chat template would write it
differently once another follows. So the next turn finds it in the KV cache, and the trainer sees what the engine saw.
"""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from tutelage.batch import Example
from tutelage.data.rows import Row
from tutelage.engine.engine import Engine, Request
from tutelage.engine.grammar import OutputSpec
from tutelage.engine.sampling import Sampler
from tutelage.errors import UserError
from tutelage.rl.episodes import Call, Episode
from tutelage.rl.toolbox import Toolbox, ToolResult, failure
from tutelage.rl.user_code import in_thread
from tutelage.text.calls import CallReader, whole_calls
from tutelage.text.chat import ChatEncoder
from tutelage.text.messages import Message, Tool, parse_messages
from tutelage.text.stream import StreamDecoder
from tutelage.text.thoughts import with_thought

# The seconds for which the engine waits for tools, over a whole `play`. Quick tools then always give the same batches,
# and so the same rounding. Once the time is spent, the engine goes on with whichever episodes are ready.
PATIENCE = 0.3
MAX_RESULT, MIN_RESULT = 100_000, 32  # characters: a longer result is cut, down to this if the context is short
CUT = " [cut]"


def check_takes_tools(encoder: ChatEncoder) -> None:
    if not encoder.template:
        raise UserError("--tools needs a chat template, and this model has none. `tutelage sft` gives it one.")


class Player:
    """One episode in play. `prompt` encodes the row's messages and tools. `limit` is the most tokens in a turn."""

    def __init__(
        self,
        row: Row,
        prompt: list[int],
        encoder: ChatEncoder,
        sampler: Sampler,
        limit: int,
        toolbox: Toolbox | None = None,
        state: Future[object] | None = None,
        on_message: Callable[[Message, bool], object] = lambda *_: None,
    ) -> None:
        """`state` continues an earlier episode's, as in a chat. `on_message` is also told if that is the answer."""
        if toolbox:
            check_takes_tools(encoder)
        self.row, self.episode = row, Episode(list(row.prompt), len(row.prompt))
        self._encoder, self._sampler, self._limit, self._toolbox = encoder, sampler, limit, toolbox
        self._tokens, self._targets, self._turn_start = list(prompt), list[int](), len(prompt)
        self._state, self._on_message = state or (toolbox and toolbox.new_state(row)), on_message
        self._waiting: list[Call] = []  # the last turn's calls
        sampler.observe(prompt)

    @property
    def example(self) -> Example:
        """The targets are the sampled tokens, and the column `engine` their log-probabilities as they were drawn."""
        return Example(self._tokens, self._targets, {"engine": self._sampler.logprobs})

    def request(self, max_length: float) -> Request:
        self._turn_start, limit = len(self._tokens), min(self._limit, max_length - len(self._tokens))
        return Request(list(self._tokens), self._sampler, int(limit), self._encoder.stop_ids)

    def take(self, token: int) -> None:
        self._targets.append(len(self._tokens))
        self._tokens.append(token)

    def end_turn(self, *, finished: bool) -> Future[list[ToolResult]] | None:
        """Read the turn, and start its calls. Returns None if the episode is over."""
        episode, encoder, tools = self.episode, self._encoder, self.row.tools
        text, thought = self._decoded(finished, markers=bool(tools))
        message = with_thought({"role": "assistant", "content": text}, thought)
        self._waiting = []
        if tools and finished and encoder.template:
            message, self._waiting = _with_calls(message, encoder, tools, len(episode.calls))
        self._add(message, is_answer=not self._waiting)
        episode.calls += self._waiting
        episode.answer, episode.ending = message["content"], "stop" if finished else "length"
        if not self._toolbox:  # nothing runs a row's own tools, and a reward of the text reads their calls there
            episode.answer = self._decoded(finished, markers=False)[0] if tools else text
        elif self._waiting and episode.turns < self._toolbox.max_turns:
            return in_thread(partial(self._run_calls, self._toolbox))
        elif self._waiting:
            episode.ending = "turns"
        return None

    def _decoded(self, finished: bool, *, markers: bool) -> tuple[str, str]:
        """The last turn's text and thought. With `markers`, the text keeps the special tokens of calls."""
        encoder, start = self._encoder, self._turn_start
        decoder = encoder.decoder(self._tokens[:start], shown=encoder.call_markers if markers else ())
        decoder = decoder if encoder.template else StreamDecoder(encoder.tokenizer)
        text = "".join(map(decoder.push, self._tokens[start : len(self._tokens) - finished])) + decoder.finish()
        return text, decoder.thought

    def _run_calls(self, toolbox: Toolbox) -> list[ToolResult]:
        """In order, since one call may change the state that the next reads."""
        state, names = self.state(), ", ".join(tool["function"]["name"] for tool in toolbox.schemas)
        unread = failure(f"the call is malformed, or names no tool. The tools are {names}.")
        return [toolbox.run(state, call.name, call.arguments) if call.name else unread for call in self._waiting]

    def state(self) -> object:
        return self._toolbox.started(self._state) if self._toolbox and self._state else None

    def read_results(self, results: list[ToolResult], max_length: float) -> bool:
        """Append the results, cut to leave room for a turn. Returns whether the episode can go on."""
        episode, left = self.episode, max_length - len(self._tokens)
        self.episode.calls[-len(results) :] = [
            call._replace(result=result.text, failed=result.failed)
            for call, result in zip(self._waiting, results, strict=True)
        ]
        size = min(MAX_RESULT, max(len(result.text) for result in results))
        while True:
            replies = _as_messages(episode.messages[-1], [result.text for result in results], size)
            tokens = self._encoder.after_calls(episode.messages, replies, self.row.tools, self._tokens[-1])
            if len(tokens) + min(self._limit, left / 2) <= left or size <= MIN_RESULT:
                break
            size = max(MIN_RESULT, size * 2 // 3)
        if len(tokens) >= left:
            episode.ending = "length"
            return False
        self._tokens += tokens
        self._sampler.observe(tokens)
        for reply in replies:
            self._add(reply, is_answer=False)
        return True

    def _add(self, message: Message, *, is_answer: bool) -> None:
        self.episode.messages.append(message)
        self._on_message(message, is_answer)


def play(engine: Engine, players: Sequence[Player], max_length: int | None = None) -> None:
    """Play episodes to their ends on an idle engine. Each must have room for a token within `max_length`."""
    longest = min(max_length or math.inf, math.inf if engine.shifts_context else engine.max_seq_len)
    writing: dict[Request, Player] = {}
    calling: dict[Future[list[ToolResult]], Player] = {}
    patience = PATIENCE

    def start_turn(player: Player, *, urgent: bool) -> None:
        engine.add(request := player.request(longest), urgent=urgent)
        writing[request] = player

    try:
        for player in players:
            start_turn(player, urgent=False)
        while writing or calling:
            if calling and patience > 0:
                began = time.monotonic()
                wait(calling, patience)
                patience -= time.monotonic() - began
            elif not writing:
                wait(calling, return_when=FIRST_COMPLETED)
            for future in [future for future in calling if future.done()]:
                if (player := calling.pop(future)).read_results(future.result(), longest):
                    start_turn(player, urgent=True)  # before new episodes push its earlier turns out of the cache
            for output in engine.step() if writing else []:
                if output.request.failure:
                    raise output.request.failure
                (player := writing[output.request]).take(output.token)
                if output.finish:
                    del writing[output.request]
                    if results := player.end_turn(finished=output.finish == "stop"):
                        calling[results] = player
    finally:
        for request in writing:
            engine.abort(request)
    for player in players:
        player.episode.state = player.state()


def _with_calls(message: Message, encoder: ChatEncoder, tools: list[Tool], earlier: int) -> tuple[Message, list[Call]]:
    """A turn with its calls parsed. If one cannot be read, the turn stays as text and gives a call with no name.

    No grammar held the model to the form, since the trainer's probabilities would then not be those it sampled from.
    """
    form, schemas, text = encoder.call_format, OutputSpec.calling(tools).tools, message["content"]
    words, parts = CallReader(form, schemas, []).push(text, final=True)
    if not parts:
        return message, [Call("", {})] * any(form.trigger(name) in text for name in schemas)
    written = [
        call | {"id": f"call_{number:04}", "arguments": call["arguments"] or "?"}
        for number, call in enumerate(whole_calls(parts), earlier)
    ]
    try:
        [parsed] = parse_messages([message | {"content": words, "tool_calls": written}], strict=True)
    except UserError:
        return message, [Call("", {})]
    return parsed, [Call(**call["function"]) for call in parsed["tool_calls"]]


def _as_messages(turn: Message, results: list[str], size: int) -> list[Message]:
    """The results of a turn's calls, each cut to `size` characters."""
    names = [{"tool_call_id": call["id"], "name": call["function"]["name"]} for call in turn.get("tool_calls", ())]
    return [
        {"role": "tool", "content": text[:size] + CUT * (len(text) > size)} | name
        for text, name in zip(results, names or [{}], strict=True)
    ]
