"""Has one of our models answer recorded calls too, and compares its answers with the upstream's."""

import json
from concurrent.futures import wait

from tutelage.errors import UserError
from tutelage.evals import matching
from tutelage.evals.intervals import proportion
from tutelage.server.background import Background
from tutelage.server.completion_store import CompletionStore, Selection, Shadowed, Stored
from tutelage.server.errors import ApiError
from tutelage.server.exchange import Json
from tutelage.server.generation import Generation
from tutelage.server.traffic.routing import RoutingFile
from tutelage.text.messages import parse_messages, without

EXAMPLES = 20  # of disagreements in a report


class Shadow(Background):
    """It works from the store, one call at a time, so the app never waits for it and a backlog takes no memory."""

    def __init__(self, store: CompletionStore, routes: RoutingFile, generation: Generation) -> None:
        super().__init__()
        self._store, self._routes, self._generation = store, routes, generation
        self._last = 0  # the number of the last call that it took, which saves searching those before it

    def work(self) -> bool:
        routing = self._routes.routing
        if routing.mode != "shadow" or not (calls := self._store.find(self._waiting(), limit=1)):
            return False
        request = without(calls[0].request, "stream", "stream_options", "store", "n")
        future = self._generation.submit("/v1/chat/completions", json.dumps(request).encode(), routing.model)
        while not wait([future], timeout=0.1).done:
            if self.closing.is_set() or self._routes.routing is not routing:
                future.cancel()
                return True
        try:
            outcome = _compared(routing.model, calls[0], future.result()["choices"][0]["message"])
        except (ApiError, UserError) as error:
            outcome = Shadowed(routing.model, "refused", None, str(error))
        self._store.set_shadow(calls[0].number, outcome)
        self._last = calls[0].number
        return True

    def report(self) -> Json:
        """On the calls that the routing's model has shadowed, and that are still stored."""
        routing = self._routes.routing
        scores = self._store.shadow_scores(routing.model)
        compared = [(outcome == "agreed", chrf) for outcome, chrf in scores if outcome != "refused"]

        def latest(outcome: str) -> list[Json]:
            found = self._store.find(Selection(shadow=(routing.model, outcome)), EXAMPLES, newest_first=True)
            return [
                {"id": call.completion["id"], "upstream": call.answer, "shadow": call.shadow_answer} for call in found
            ]

        return {
            "compared": len(compared),
            "refused": len(scores) - len(compared),
            "waiting": self._store.count(self._waiting()) if routing.mode == "shadow" else 0,
            "agreement": vars(proportion([agreed for agreed, _ in compared])) if compared else None,
            "chrf": sum(chrf for _, chrf in compared) / len(compared) if compared else None,
            "disagreements": latest("differed"),
            "refusals": latest("refused"),
        }

    def _waiting(self) -> Selection:
        """Only calls since the shadowing began, so that none is one that the model was trained on."""
        after = max(self._routes.since, self._last)
        return Selection(asked=self._routes.routing.replaces, recorded=True, after=after, unshadowed=True)


def _compared(model: str, call: Stored, answer: Json) -> Shadowed:
    """As an evaluation compares them: JSON whatever its spacing and key order, and tool calls in any order."""
    from sacrebleu import sentence_chrf  # slow to import

    theirs, ours = parse_messages([call.answer, answer])
    agreed = matching.is_right(None if matching.calls(theirs) + matching.calls(ours) else "JSON records", theirs, ours)
    chrf = sentence_chrf(matching.as_text(ours), [matching.as_text(theirs)]).score
    return Shadowed(model, "agreed" if agreed else "differed", chrf, answer)
