"""Words, sentences and quotations, in scripts with spaces and without."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise

# Thai, Lao, Burmese, Khmer, kana, Chinese characters and Hangul: a space does not mark each of their words.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U000323af"
)
QUOTE_WORDS = 28  # in an answer and its quote together
SUPPORTED_SHARE = 0.75  # of an answer's keywords, which must stand in one sentence
_STOP_WORDS = (
    "a an the of in on at to for from by with as and or is are was were be been do does did has have had it its this "
    "that there what which who whom whose when where why how many much can could would should i my me we our you your "
    "s 什 么 什么 哪 谁 吗 呢 怎 怎么 多少 如何 的 是 了 我"
)
STOP_WORDS = frozenset(_STOP_WORDS.split())

_NEGATIONS = {"no", "not", "never", "t", "不", "没", "无"}  # "t" ends "don't"
_CHARACTER = re.compile(f"[{UNSPACED}]")
_WORD = re.compile(rf"[{UNSPACED}]|\d+(?:[.,]\d+)+|[^\W_{UNSPACED}]+")
_SENTENCE_END = re.compile(r"""[.!?]["”’)\]]*\s+(?=[^a-z])|[。！？।]["”’）」]*\s*|\n""")
_ABBREVIATION = re.compile(r"\b([A-Z]|Mrs?|Ms|Dr|St|No|Inc|Ltd|Co|Prof|Fig|vs?|ca?|e\.g|i\.e|approx)\.\s+$")
_CLAUSE_END = re.compile(r"[,;:]\s+|\s[–—]\s|[，；：—]")
_CLAUSE_END_OR_CONJUNCTION = re.compile(
    rf"{_CLAUSE_END.pattern}|\s(?=(and|but|that|which|who|when|where|while|because|after|before)\s)"
)


def words(text: str) -> list[str]:
    """Without case or punctuation. Each character of an unspaced script is one."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def keywords(text: str) -> set[str]:
    """The words that carry meaning, cut to their first letters so that "claims" matches "claimed"."""
    return {word if word[0].isdigit() else word.removesuffix("s")[:5] for word in words(text) if word not in STOP_WORDS}


def length(text: str) -> float:
    """In words. A character of an unspaced script counts as half of one."""
    spaced, characters = _CHARACTER.subn(" ", text)
    return sum(any(map(str.isalnum, word)) for word in spaced.split()) + characters / 2


def contains(text: str, part: str) -> bool:
    """Whether the words of `part` stand in the text, whole and in order. So "17" does not contain "7"."""
    return bool(wanted := words(part)) and f" {' '.join(wanted)} " in f" {' '.join(words(text))} "


def sentences(text: str) -> list[str]:
    """Each keeps the space after it, so joining them gives the text back."""
    ends = (found.end() for found in _SENTENCE_END.finditer(text))
    return _cut(text, (end for end in ends if text[end - 1] == "\n" or not _is_abbreviation(text, end)))


def _is_abbreviation(text: str, end: int) -> bool:
    return bool(_ABBREVIATION.search(text, max(0, end - 12), end))


def _cut(text: str, ends: Iterator[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)]) if start < end]


def supporting_span(text: str, answer: str) -> str | None:
    """The answer in the text's words: the shortest part of a sentence with most of its keywords and all its numbers."""
    wanted, spans = keywords(answer), []
    for sentence in sentences(text):
        if contains(sentence, answer):
            return answer.strip().rstrip(".。")
        hits = [(found, shared) for found in _WORD.finditer(sentence) if (shared := keywords(found[0]) & wanted)]
        present = {word for _, shared in hits for word in shared}
        lacks_much = any(word[0].isdigit() or word in _NEGATIONS for word in wanted - present)
        if lacks_much or len(present) < SUPPORTED_SHARE * len(wanted):
            continue
        for start, (first, _) in enumerate(hits):
            missing = set(present)
            for last, shared in hits[start:]:
                if not (missing := missing - shared):
                    spans.append(sentence[first.start() : last.end()])
                    break
    return min(spans, key=len, default=None)


def quotation(text: str, question: str, answer: str) -> str | None:
    """The sentence that holds the answer and is most like the question. Of a long one, only some clauses.

    If even the answer's own clause is too long, it is the answer alone.
    """
    asked = keywords(question)

    def overlap(part: str) -> int:
        return len(asked & keywords(part))

    if not (holding := [sentence for sentence in sentences(text) if contains(sentence, answer)]):
        return None
    sentence = max(holding, key=overlap)
    for boundary in _CLAUSE_END, _CLAUSE_END_OR_CONJUNCTION:
        parts = _cut(sentence, (found.end() for found in boundary.finditer(sentence)))
        if fitting := [run for run in _longest_runs(parts, QUOTE_WORDS - length(answer)) if contains(run, answer)]:
            return max(fitting, key=overlap).strip().rstrip(",;:，；：—– ")
    return answer


def _longest_runs(parts: list[str], most: float) -> Iterator[str]:
    """From each part on, as many as fit in `most` words."""
    sizes = list(map(length, parts))
    for start in range(len(parts)):
        end, size = start, 0.0
        while end < len(parts) and size + sizes[end] <= most:
            end, size = end + 1, size + sizes[end]
        yield "".join(parts[start:end])
