"""`serve --documents`: the passages that a request is given, and those that its answer quotes and names."""

from functools import partial

from tutelage.documents.citing import Citations
from tutelage.documents.index import Index
from tutelage.documents.passages import Passage
from tutelage.documents.prompt import grounded
from tutelage.engine.llm import LLM
from tutelage.engine.reply import Reply
from tutelage.server.exchange import Json
from tutelage.text.messages import Message


class Sources:
    """With no index, it changes neither the messages nor the response."""

    def __init__(self, index: Index | None, llm: LLM, messages: list[Message]) -> None:
        self.messages, self._passages = grounded(messages, index) if index else (messages, list[Passage]())
        self._citations = Citations.of(llm.source) if index else None

    def add_quotes(self, replies: list[Reply]) -> None:
        """An answer that follows a grammar, such as JSON, stays as it is."""
        for reply in replies:
            if self._citations and not getattr(reply.request.sampler, "constraint", None):
                reply.ending = partial(self._citations.quote, self.messages, self._passages)

    def of(self, reply: Reply) -> Json:
        """The field to add to a finished answer."""
        if not self._citations:
            return {}
        return {"sources": [passage.as_json() for passage in self._citations.sources(self._passages, reply.text)]}
