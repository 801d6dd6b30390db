"""Requests whose answers quote their prompts. The texts are model-written."""

_LETTER = (
    "Dear Ms Okafor, thank you for your letter of 3 March about the heating in the north wing. Our engineer visited "
    "the building on Tuesday and found that two of the valves had siezed. She has orderd new ones, which should arrive "
    "within ten days. Until then we will lend you four electric heaters, and we will pay for the power that they use. "
    "Please tell the caretaker were you would like them to stand. We are sorry for the trouble that this has caused "
    "your staff, and we will write again as soon as the work is finished."
)
_CODE = """def summarise(orders):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        name = order["customer"]
        if name not in totals:
            totals[name] = 0
        totals[name] += order["price"] * order["quantity"]
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for name, total in ranked:
        print(f"{name}: {total:.2f}")
    return totals"""
_MINUTES = (
    "The committee met on Monday in the village hall. The treasurer reported that the summer fair raised more money "
    "than in any earlier year. The roof of the hall leaks above the kitchen and must be mended before the winter. Two "
    "builders have been asked what they would charge for the work on the roof. The library will now open on Saturday "
    "mornings as well as on weekdays. The next meeting will be held on the first Monday of November."
)
_RECORD = """{
  "name": "Harbour Street Bakery",
  "address": {"street": "14 Harbour Street", "town": "Porthaven", "postcode": "PH2 7QL"},
  "opens": "07:00",
  "closes": "16:30",
  "products": ["sourdough", "rye bread", "cinnamon buns", "almond croissants", "apple cake"],
  "delivers": false,
  "staff": 6
}"""

REQUESTS = [
    f"Correct the spelling in this letter, and change nothing else.\n\n{_LETTER}",
    f"Rewrite this function with the variable `totals` renamed to `sums`.\n\n```python\n{_CODE}\n```",
    f"Extract each sentence of these minutes, word for word, as a numbered list.\n\n{_MINUTES}",
    f"Change `staff` to 8 in this JSON, and give the whole JSON back.\n\n```json\n{_RECORD}\n```",
]
