"""POST /v1/classify: a label model's probability for each of its labels."""

from typing import Annotated, Any

from pydantic import Field

from tutelage.engine.llm import LLM
from tutelage.server.body import BOOKKEEPING, ModelRequest
from tutelage.server.errors import ApiError, as_bad_request
from tutelage.server.exchange import Exchange, Json

MAX_INPUTS = 256


class ClassifyRequest(ModelRequest):
    ignored = BOOKKEEPING

    input: str | Annotated[list[str], Field(min_length=1, max_length=MAX_INPUTS)] | None = None
    messages: Any = None


class Classify(Exchange):
    """Its replies come in rounds, each of which goes deeper into the labels that are still likely."""

    def __init__(self, llm: LLM, request: ClassifyRequest) -> None:
        if (request.input is None) == (request.messages is None):
            raise ApiError(400, "Give either input or messages.", "input")
        param, given = ("messages", request.messages) if request.input is None else ("input", request.input)
        conversations: list[Any] = request.input if isinstance(request.input, list) else [given]
        with as_bad_request(param if llm.classifier else "model"):
            self._classification = llm.classification(conversations)
        self._rounds = self._classification.rounds()
        super().__init__("classify-", llm, None, next(self._rounds, []))

    def next_round(self) -> bool:
        self.replies = next(self._rounds, [])
        return bool(self.replies)

    def whole(self) -> Json:
        data = [
            {"index": index, "label": next(iter(probabilities)), "probabilities": probabilities}
            for index, probabilities in enumerate(self._classification.probabilities())
        ]
        return self.head("list") | {"data": data, "calibrated": self._classification.is_calibrated}
