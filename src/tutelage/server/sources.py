"""`serve --documents`: the passages that a request is given, and those that its answer names."""

from tutelage.documents.index import Index
from tutelage.documents.passages import Passage
from tutelage.documents.prompt import decline_of, grounded, sources_of
from tutelage.engine.llm import LLM
from tutelage.engine.reply import Reply
from tutelage.server.exchange import Json
from tutelage.text.messages import Message


class Sources:
    """With no index, it changes neither the messages nor the response."""

    def __init__(self, index: Index | None, llm: LLM, messages: list[Message]) -> None:
        self.messages, self._passages = grounded(messages, index) if index else (messages, list[Passage]())
        self._decline = index and decline_of(llm.source)

    def of(self, reply: Reply) -> Json:
        """The field to add to a finished answer."""
        if not self._decline:
            return {}
        return {"sources": [passage.as_json() for passage in sources_of(reply.text, self._passages, self._decline)]}
