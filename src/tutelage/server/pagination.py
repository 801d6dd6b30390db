"""Lists as the API gives them: a page at a time, with the id of the last item as the cursor."""

from collections.abc import Mapping
from typing import Annotated, Literal

from fastapi import Query

from tutelage.server.exchange import Json

Limit = Annotated[int, Query(ge=1, le=10_000)]
Order = Literal["asc", "desc"]


def paginate(items: list[Json], after: str | None, limit: int, order: Order = "desc") -> Json:
    """`items` are in the order of their ids, so the cursor still works if its own item has been deleted."""
    if order == "asc":
        return page([item for item in items if not after or item["id"] > after], limit)
    return page([item for item in reversed(items) if not after or item["id"] < after], limit)


def page(following: list[Json], limit: int) -> Json:
    data = following[:limit]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return {"object": "list", "data": data, "has_more": len(following) > limit} | ends


def metadata_filter(query: Mapping[str, str]) -> dict[str, str]:
    """The pairs in a query such as ?metadata[team]=sales."""
    return {key[len("metadata[") : -1]: value for key, value in query.items() if key.startswith("metadata[")}
