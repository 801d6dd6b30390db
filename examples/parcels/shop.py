"""The tools of an invented shop. An order's place takes two calls: only the order knows its parcel's code."""

import random

CITIES = ["Oslo", "Paris", "Rome", "Madrid", "Berlin", "Vienna", "Prague", "Dublin", "Lisbon", "Athens", "Warsaw"]
CITIES += ["London", "Geneva", "Munich", "Milan", "Boston", "Denver", "Tokyo", "Sydney", "Cairo"]

_random = random.Random(0)
_CODES = [f"{letter}{number}" for letter in "BKMRTX" for number in range(100, 1000)]
ORDERS = dict(zip(_random.sample(range(1000, 10_000), 500), _random.sample(_CODES, 500), strict=True))
PARCELS = {code: _random.choice(CITIES) for code in ORDERS.values()}


def find_order(order: int) -> dict:
    """Look up an order."""
    if order not in ORDERS:
        raise LookupError("no such order")
    return {"parcel": ORDERS[order]}


def track_parcel(parcel: str) -> dict:
    """Track a parcel."""
    if parcel not in PARCELS:
        raise LookupError("no such parcel")
    return {"city": PARCELS[parcel]}


def reward(episode, row) -> bool:
    """The answer names the right city and no other, and a tool gave that city, so a lucky guess earns nothing."""
    named = [city for city in CITIES if city in episode.answer]
    return named == [row["answer"]] and any(row["answer"] in (call.result or "") for call in episode.calls)
