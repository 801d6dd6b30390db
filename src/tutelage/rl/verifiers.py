"""The built-in rewards. Each takes one answer out of the text and compares it whole, so that hedging earns nothing."""

import json
import re
from fractions import Fraction

from tutelage.rl.math_worker import equivalent

MAX_LENGTH = 200  # characters of a final answer

_NUMBER = r"(?<![0-9.])(?:(?<![A-Za-z0-9_)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+|/[1-9]\d*)?"
_WORD = r"(?u:[^\W\d_]{2,}+|[\u2e80-\ud7af])"
_QUANTITY = re.compile(rf"(?:{_WORD}|[A-Z]:|[\s:*€£¥])*+({_NUMBER})(?:\s+{_WORD}|[\u2e80-\ud7af\s.%°*$€£])*+", re.ASCII)
_CANDIDATE = re.compile(
    r"(?<!\d)\$\$?([^$\s](?:[^$]*[^$\s])?)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]"  # delimited LaTeX
    r"|(?<![!-~])(?=[!-~]*(?:\\[a-z]|\^))([!-~]+)"  # bare LaTeX, such as \frac{3}{4} or 2^5
    rf"|({_NUMBER})",
    re.ASCII,
)
_MARKER = re.compile(r"####|\\boxed\s*\{")
_PROSE = re.compile(rf"(?<![\\{{A-Za-z]){_WORD}(?![^{{}}]*\}})")  # a word outside LaTeX's commands and their braces
_BETWEEN_GUESSES = re.compile(r"[\s,;/~$-]*(?:or|and|to|或者?)?[\s,$]*", re.IGNORECASE)
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!\s?|\\,)(?=\d{3})")
_ARITHMETIC = re.compile(r"[\d)}]\s*(?:[-+*×]|\\times|\\cdot)\s*+(?!10\s*\^)\S")


def same_text(answer: str, expected: str) -> bool:
    """Case, spacing and a closing full stop make no difference."""

    def folded(text: str) -> list[str]:
        return text.strip().rstrip(".。").casefold().split()

    return folded(answer) == folded(expected) != []


def same_number(answer: str, expected: str) -> bool:
    """Whether two texts have equal final answers. Plain numbers are compared exactly, and the rest by math-verify."""
    given, right = final_answer(answer), final_answer(expected)
    if given is None or right is None:
        return False
    if isinstance(right, Fraction):
        if isinstance(given, Fraction):
            return given == right
        if _ARITHMETIC.search(given.rpartition("=")[2]):  # or repeating the question, 6*7, would count as 42
            return False
    return given == right or equivalent(str(given), str(right))


def final_answer(text: str) -> Fraction | str | None:
    """What the last `\\boxed{}` or `####` marks, or else the last number or formula. A list of guesses gives None."""
    text = _THOUSANDS.sub(",", text).replace("\\$", "$").replace("\\%", "%").replace("−", "-")
    if markers := list(_MARKER.finditer(text)):
        rest = text[markers[-1].end() :]
        if markers[-1][0] != "####":
            return _value(_up_to_closing_brace(rest))
        text = rest.partition("\n")[0]
    if "\n" not in text.strip() and not _PROSE.search(text):
        return _value(text)
    for line in reversed(text.splitlines()):
        if found := [each for each in _CANDIDATE.finditer(line) if re.search(r"\d|\\pi", each[0])]:
            if len(found) > 1 and _BETWEEN_GUESSES.fullmatch(line, found[-2].end(), found[-1].start()):
                return None
            return _value(next(filter(None, found[-1].groups())))
    return None


def _up_to_closing_brace(text: str) -> str:
    """Empty if the brace never closes, as when the answer was cut off."""
    depth = 1
    for index, character in enumerate(text):
        depth += (character == "{") - (character == "}")
        if not depth:
            return text[:index]
    return ""


def _value(text: str) -> Fraction | str | None:
    """A Fraction for a plain number, with or without a unit, and otherwise the formula."""
    text = text.strip().rstrip(".,;!。").strip("*")
    if len(text) > MAX_LENGTH or not re.search(r"[\d\\]", text):
        return None
    if text.count("=") == 1 and (found := _QUANTITY.fullmatch(text.partition("=")[2])):
        text = found[1]
    if found := _QUANTITY.fullmatch(text):
        return Fraction(re.sub("[$,]", "", found[1]))
    return re.sub(r"\$|^\\[(\[]|\\[)\]]$", "", text)


def is_json(answer: str) -> bool:
    """An object or an array with something in it: `1` and `{}` are valid too, and the easiest things to learn."""
    try:
        value = json.loads(answer, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict | list) and bool(value)
