"""/v1/feedback: stores, lists and deletes people's ratings, corrections and comparisons."""

import asyncio
import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Path, Query, Request
from pydantic import Field

from tutelage.errors import UserError
from tutelage.feedback.entries import Entries, Entry
from tutelage.feedback.erasure import erase_copies
from tutelage.server.body import Body, read_body
from tutelage.server.errors import ApiError, as_bad_request
from tutelage.server.exchange import Json
from tutelage.server.guard import Keys
from tutelage.server.models import ServedModels
from tutelage.server.recent import ConversationCache
from tutelage.text.messages import parse_messages, parse_tools

_MAX_ID = 2**63 - 1
_OUR_ID = re.compile(r"(chatcmpl-|resp_)[0-9a-f]{32}")  # random, unlike one that a client may make up
_Id = Annotated[int, Path(ge=0, le=_MAX_ID)]
# A secret that the caller makes up and sends with its feedback. Everyone shares the API key, so that proves nothing.
_Token = Annotated[str | None, Header(alias="X-Feedback-Token", min_length=16)]


def feedback_routes(models: ServedModels, recent: ConversationCache, keys: Keys) -> APIRouter:
    router, entries = APIRouter(), Entries(models.workspace)

    def owner(http: Request, token: str | None) -> str | None:
        """Whose entries the caller may read and delete. None means everyone's."""
        if keys.allow_admin(http.headers):
            return None
        if token:
            return _hashed(token)
        message = "This needs the server's --admin-key, or the X-Feedback-Token that your own feedback was sent with."
        raise ApiError(403, message, code="admin_key_required")

    def stored(number: int, owner: str | None) -> Entry:
        if entry := entries.get(number, owner):
            return entry
        raise ApiError(404, f"There is no feedback {number}{' of yours' if owner else ''}.")

    def find(admin: bool, caller: str | None, completion_id: str, choice: int, param: str) -> Entry:
        """A completion that is in memory, or was rated before by this caller."""
        if kept := recent.get(completion_id):
            if choice >= len(kept.answers):
                raise ApiError(400, f"That completion has no choice {choice}.", "choice")
            return Entry(kept.model, kept.messages, kept.tools, kept.answers[choice], completion_id, choice)
        for rated in entries.about(completion_id, choice):
            if admin or (rated.owner == caller if rated.owner else _OUR_ID.fullmatch(completion_id)):
                return Entry(rated.model, rated.messages, rated.tools, rated.answer, completion_id, choice)
        missing = f"No chat completion or response {completion_id!r} is in memory any more."
        raise ApiError(404, f"{missing} Send the conversation as messages.", param, "completion_not_found")

    def erase(gone: Entry, left: Entry | None) -> None:
        """Remove from our other copies what the database no longer has of an entry."""
        if not left:
            recent.remove(gone.completion_id or "")
            for answer in filter(None, [None if gone.completion_id else gone.answer, gone.rejected]):
                recent.remove_answer(gone.messages, answer)
        if not left or gone.correction not in (None, left.correction):
            erase_copies(models.workspace, gone, models.folder)

    @router.post("")
    async def rate(http: Request, token: _Token = None) -> Json:
        def save() -> Json:
            request = FeedbackRequest.parse(body)
            entry = request.entry(partial(find, keys.allow_admin(http.headers), _hashed(token)), models.first_name)
            entry, replaced = entries.save(replace(entry, owner=_hashed(token), voter=_hashed(request.user)))
            for earlier in replaced:
                erase(earlier, entry)
            return entry.as_json()

        body = await read_body(http)
        return await asyncio.to_thread(save)

    @router.get("")
    def list_entries(
        http: Request,
        token: _Token = None,
        limit: Annotated[int, Query(ge=1, le=1000)] = 50,
        after: Annotated[int, Query(ge=1, le=_MAX_ID)] = _MAX_ID,
    ) -> Json:
        whose = owner(http, token)
        found = entries.newest(limit + 1, after, whose)
        page = {"object": "list", "data": [entry.as_json() for entry in found[:limit]], "has_more": len(found) > limit}
        return page | {"counts": entries.counts(whose), "scope": "own" if whose else "all"}

    @router.delete("/{number}")
    def delete_entry(http: Request, number: _Id, token: _Token = None) -> Json:
        entry = stored(number, owner(http, token))
        entries.delete(number)
        erase(entry, None)
        return {"id": number, "object": "feedback", "deleted": True}

    @router.delete("/{number}/{part}")
    def withdraw(http: Request, number: _Id, part: Literal["rating", "correction"], token: _Token = None) -> Json:
        entry = stored(number, owner(http, token))
        erase(entry, left := entries.withdraw(number, part))
        return left.as_json() if left else {"id": number, "object": "feedback", "deleted": True}

    return router


def _hashed(secret: object) -> str | None:
    return hashlib.sha256(str(secret).encode()).hexdigest() if secret else None


class FeedbackRequest(Body):
    ignored = frozenset({"metadata"})

    completion_id: str | None = None
    choice: int = Field(0, ge=0, lt=128)
    messages: Any = None
    tools: Any = None
    model: str | None = None
    rating: Literal["up", "down"] | None = None
    correction: str | None = None
    rejected: str | dict[str, Any] | None = None
    rejected_id: str | None = None
    rejected_choice: int = Field(0, ge=0, lt=128)
    rejected_model: str | None = None
    tie: bool = False
    user: Any = None

    def entry(self, find: Callable[[str, int, str], Entry], model: str) -> Entry:
        """`find` looks up a completion's id and choice. `model` is the one in service."""
        if self.messages is not None:
            entry = self._from_messages(model)
        elif self.completion_id is not None:
            entry = find(self.completion_id, self.choice, "completion_id")
        else:
            raise ApiError(400, "Give the answer's completion_id, or the conversation as messages.", "completion_id")
        entry.rating, entry.correction = self.rating, ((self.correction or "").strip() and self.correction) or None

        if self.rejected_id is not None:
            loser = find(self.rejected_id, self.rejected_choice, "rejected_id")
            if loser.messages != entry.messages:
                raise ApiError(400, "The two answers are not to the same conversation.", "rejected_id")
            entry.rejected, entry.rejected_id, entry.rejected_model = loser.answer, self.rejected_id, loser.model
        elif self.rejected is not None:
            with as_bad_request("rejected"):
                given = {"content": self.rejected} if isinstance(self.rejected, str) else self.rejected
                [entry.rejected] = parse_messages([given | {"role": "assistant"}])
            entry.rejected_model = self.rejected_model
        elif self.tie:
            raise ApiError(400, "A tie needs the other answer, as rejected or rejected_id.", "tie")
        entry.tie = self.tie

        if not (entry.rating or entry.correction or entry.rejected):
            raise ApiError(400, "Give a rating, a correction, or the answer that was rejected.", "rating")
        if entry.rejected and (entry.rating or entry.correction):
            raise ApiError(400, "Send a comparison apart from a rating or a correction.", "rejected")
        if entry.answer is None and (entry.rating or entry.rejected):
            raise ApiError(400, "messages must end with the assistant's answer that is rated.", "messages")
        return entry

    def _from_messages(self, model: str) -> Entry:
        with as_bad_request("tools"):
            tools = parse_tools(self.tools)
        with as_bad_request("messages"):
            messages = parse_messages(self.messages)
            answer = messages.pop() if messages[-1]["role"] == "assistant" else None
            if not any(message["role"] == "user" for message in messages):
                raise UserError("messages has no user turn.")
        return Entry(self.model or model, messages, tools, answer, self.completion_id, self.choice)
