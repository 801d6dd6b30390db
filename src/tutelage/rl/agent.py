"""A loaded model that uses tools outside training: for the rows of a file, and in a chat."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import batched

from tutelage.data.rows import Row
from tutelage.engine.clients import Answer, LocalClient, Seeds
from tutelage.engine.llm import LLM
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.errors import UserError
from tutelage.rl.episodes import Episode
from tutelage.rl.play import Player, check_takes_tools, play
from tutelage.rl.toolbox import Toolbox
from tutelage.text.messages import Message, parse_messages

CHUNK = 128  # rows that are played together. After a kill, the calls of at most this many rows are made again.
OUT_OF_TURNS = "still calling tools at --max-turns"


class AgentClient(LocalClient):
    """An answer's `calls` are those of its whole episode, each with its `result`."""

    def __init__(self, llm: LLM, toolbox: Toolbox) -> None:
        super().__init__(llm)
        check_takes_tools(llm.encoder)
        self._toolbox = toolbox

    def answer(self, rows: Sequence[Row], max_tokens: int, temperature: float, seeds: Seeds) -> Iterator[Answer]:
        for chunk in batched(zip(self._toolbox.offered(rows), seeds, strict=True), CHUNK):
            players: list[Player | Answer] = []
            for row, seed in chunk:
                try:
                    prompt, sampler = _prompt(self.llm, row), Sampler(SamplingParams(temperature, seed=seed))
                    players.append(Player(row, prompt, self.llm.encoder, sampler, max_tokens, self._toolbox))
                except UserError as error:
                    players.append(Answer("", str(error)))
            play(self.llm.engine, [player for player in players if isinstance(player, Player)])
            yield from (_as_answer(each.episode) if isinstance(each, Player) else each for each in players)


class AgentChat:
    """Each of the user's messages starts an episode. Those of one conversation share the tools' state."""

    def __init__(self, llm: LLM, toolbox: Toolbox, limit: int, sampling: SamplingParams) -> None:
        check_takes_tools(llm.encoder)
        self._llm, self._toolbox, self._limit, self._sampling = llm, toolbox, limit, sampling
        self._state: Future[object] | None = None

    def respond(self, messages: list[Message], show: Callable[[Message, bool], object]) -> list[Message]:
        """The messages that follow these. Ctrl-C ends the episode early."""
        llm, row = self._llm, Row("The chat", parse_messages(messages), self._toolbox.schemas, None, {})
        if not any(message["role"] == "assistant" for message in messages):
            self._state = self._toolbox.new_state(row)
        sampler = Sampler(self._sampling)
        player = Player(row, _prompt(llm, row), llm.encoder, sampler, self._limit, self._toolbox, self._state, show)
        with suppress(KeyboardInterrupt):
            play(llm.engine, [player])
        episode = player.episode
        if episode.ending == "turns":
            llm.reporter.say(f"The model is {OUT_OF_TURNS}.")
        added = episode.messages[episode.start :]
        if added and "tool_calls" in added[-1]:  # some templates refuse a call that has no result
            added.pop()
        return added if added and added[-1]["role"] == "assistant" else [*added, {"role": "assistant", "content": ""}]


def _prompt(llm: LLM, row: Row) -> list[int]:
    llm.engine.check_fits(len(prompt := llm.encoder.prompt(row.prompt, row.tools)), 1)
    return prompt


def _as_answer(episode: Episode) -> Answer:
    calls = [
        {"type": "function", "function": {"name": call.name, "arguments": call.arguments}, "result": call.result}
        for call in episode.calls
    ]
    return Answer(episode.answer, OUT_OF_TURNS if episode.ending == "turns" else episode.ending, episode.thought, calls)
