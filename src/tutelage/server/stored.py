"""/v1/chat/completions, other than making one: lists, reads, labels and deletes those that are stored."""

import asyncio
from dataclasses import replace

from fastapi import APIRouter, Request

from tutelage.server.body import Body, Metadata, read_body
from tutelage.server.completion_store import CompletionStore, Selection
from tutelage.server.exchange import Json
from tutelage.server.pagination import Limit, Order, metadata_filter, page, paginate
from tutelage.server.recent import ConversationCache


class UpdateRequest(Body):
    metadata: Metadata = {}


def stored_routes(store: CompletionStore, recent: ConversationCache) -> APIRouter:
    router = APIRouter()

    @router.get("")
    def list_stored(http: Request, model: str = "", after: str = "", limit: Limit = 20, order: Order = "asc") -> Json:
        """After a completion that is gone, the list starts again, so a client can delete them as it goes."""
        selection, cursor = Selection(model, metadata_filter(http.query_params)), store.number_of(after)
        selection = replace(selection, after=cursor) if order == "asc" else replace(selection, before=cursor)
        found = store.find(selection, limit + 1, newest_first=order == "desc")
        return page([stored.completion for stored in found], limit)

    @router.get("/{key}")
    def retrieve(key: str) -> Json:
        return store.get(key).completion

    @router.get("/{key}/messages")
    def list_messages(key: str, after: str = "", limit: Limit = 20, order: Order = "asc") -> Json:
        messages = store.get(key).request["messages"]
        return paginate([_listed(each, f"{key}-{at:06}") for at, each in enumerate(messages)], after, limit, order)

    @router.post("/{key}")
    async def update(key: str, http: Request) -> Json:
        await asyncio.to_thread(store.set_metadata, key, UpdateRequest.parse(await read_body(http)).metadata)
        return await asyncio.to_thread(retrieve, key)

    @router.delete("/{key}")
    def delete(key: str) -> Json:
        store.get(key)
        store.delete(key)
        recent.remove(key)
        return {"id": key, "object": "chat.completion.deleted", "deleted": True}

    return router


def _listed(message: Json, key: str) -> Json:
    """Content that was sent in parts has a field of its own."""
    parts = content if isinstance(content := message.get("content"), list) else None
    return message | {"id": key, "content": content if parts is None else None, "content_parts": parts}
