"""The verdict in plain sentences, for a reader who knows no statistics. They quote no row."""

from collections.abc import Iterator

from tutelage.evals.metrics import METRICS
from tutelage.evals.results import Results, Score

MOSTLY = 0.5
KEPT = 0.9  # of the score on general questions: less than this is reported, even if it may be chance
SMALL_GAP = 0.05  # between the accuracy on training rows and that on new ones
_DEEDS = {
    "labels": "gives the right label for {} test messages",
    "stock replies": "gives the right reply to {} test questions",
    "short answers": "gives exactly the right answer to {} test questions",
    "JSON records": "gets {} test records wholly right",
    "tool calls": "calls the right tool with the right arguments, or rightly calls none, for {} test requests",
}
_RIVALS = {
    "commonest": "Always giving the commonest answer",
    "tfidf": "A simple classifier that needs no language model (TF-IDF)",
    "few_shot": "Putting examples in the prompt of {against}, with no more training,",
}


def summarize(results: Results, scores: dict[str, Score]) -> list[str]:
    """The first sentence stands alone."""
    if not (results.kind and results.answered().new):
        return []
    opening = _free_text(results, scores) if results.kind == "free text" else _right_answers(results)
    return [opening, *_side_effects(results, scores), *_rivals(results, scores), *_more_rows(results, scores)]


def _right_answers(results: Results) -> str:
    answered = results.answered()
    score, total = answered.accuracy(results.is_right), len(answered.new)
    deed = _DEEDS[str(results.kind)].format(f"{round(score.model.value * total):,} of {total:,}")
    before = f", where {results.against} manages {round(score.against.value * total):,}" if score.against else ""
    wrong = " is mostly wrong: it" * (score.model.value < MOSTLY)
    return f"The model{wrong} {deed} ({score.model.value:.0%}){before}."


def _free_text(results: Results, scores: dict[str, Score]) -> str:
    overlap, total = scores["chrf"], len(results.answered().new)
    if (exact := scores.get("exact")) and exact.model.value >= MOSTLY:
        return (
            f"The model gives the file's answer word for word to {exact.model.value:.0%} of {total:,} test questions."
        )
    likeness = f"overlap the wanted ones by {overlap.model.value:.0f} out of 100"
    if overlap.against and overlap.change:
        closer = {1: "closer", 0: "not clearly closer", -1: "less close"}[overlap.change.sign]
        figures = f"an overlap of {overlap.model.value:.0f} out of 100, against {overlap.against.value:.0f}"
        likeness = f"are {closer} to the wanted ones than those of {results.against} ({figures})"
    return f"The model's answers to {total:,} test questions {likeness}; read some to see whether they are true."


def _side_effects(results: Results, scores: dict[str, Score]) -> Iterator[str]:
    value = {name: score.model.value for name, score in scores.items()}
    if value.get("runaway"):
        yield f"{value['runaway']:.0%} of its answers repeat themselves or never end."
    if value.get("needless_calls"):
        yield f"It calls a tool for {value['needless_calls']:.0%} of the requests that need none."
    if general := scores.get("general"):
        knows = f"answers {general.model.value:.0%} of general questions rightly"
        if not (general.against and general.change):
            yield f"Outside its task, it {'is of little use: it ' * (general.model.value < 0.2)}{knows}."
        elif general.against.value:
            lost = "most" if general.model.value < MOSTLY * general.against.value else "some"
            kept = general.model.value >= KEPT * general.against.value
            unclear = "shows no clear loss of" if kept else f"may have forgotten {lost} of"
            state = f"has forgotten {lost} of" if general.change.sign < 0 else unclear
            yield f"It {state} its general knowledge: it {knows}, and {results.against} {general.against.value:.0%}."
    if "second_turn" in value:
        asked = {i: output for i, output in results.new.items() if i in results.new_probes["second turn"]}
        first = results.versus({}, asked).share(results.is_right)
        if first and first.model.value - value["second_turn"] > 0.1:
            yield f"It does worse later in a conversation: {value['second_turn']:.0%} right as the second question."
    if "declined" in value:
        wrongly = (
            f", and {value['wrongly_declined']:.0%} of those it should answer" if "wrongly_declined" in value else ""
        )
        yield f"It declines {value['declined']:.0%} of off-topic questions{wrongly}."


def _rivals(results: Results, scores: dict[str, Score]) -> Iterator[str]:
    rivals = {name: score for name, score in scores.items() if METRICS[name].rival}
    for name, (_, theirs, lead) in rivals.items():
        if theirs and lead and lead.value <= 0 < theirs.value:
            how = "does as well" if not lead.value else "does better" if lead.sign else "does better, if not clearly"
            yield f"{_RIVALS[name].format(against=results.against)} {how}: {theirs.value:.0%} right."


def _more_rows(results: Results, scores: dict[str, Score]) -> Iterator[str]:
    """More rows close the gap between the training rows and new ones. They do not help a model that fits neither."""
    if not (seen := results.new_probes.get("training")):
        return
    if results.kind == "free text":
        logprobs = [logprob for output in seen.values() for logprob in output.logprobs[0]]
        trained, held = -sum(logprobs) / max(1, len(logprobs)), scores["loss"].model.value
        evidence = f"its loss is {trained:.2f} on rows that it was trained on and {held:.2f} on new ones"
        advice = (
            "would probably help" if held > 1.2 * trained else "may help less than longer training or a larger model"
        )
    else:
        trained = sum(map(results.is_right, seen.values())) / len(seen)
        new = results.answered().accuracy(results.is_right).model
        held, at_worst = new.value, new.low or 0.0
        evidence = f"it gets {trained:.0%} of rows that it was trained on right, and {held:.0%} of new ones"
        advice = "would probably help" if trained - held >= SMALL_GAP else "would probably add little"
        if trained - held < SMALL_GAP and trained - at_worst >= 2 * SMALL_GAP:
            advice = "may or may not help"
            evidence += f", but with so few to test on, its true share could be as low as {at_worst:.0%}"
        if trained < 0.8:
            advice = "may help less than longer training, or checking the rows with `tutelage audit`"
    yield f"More rows {advice}: {evidence}."
