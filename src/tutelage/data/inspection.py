"""What `tutelage inspect` shows: how the files were read, the rows' lengths, and which tokens are trained."""

import statistics
from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from tutelage.batch import Example
from tutelage.console import count
from tutelage.data.account import list_unusable
from tutelage.data.examples import Encoded
from tutelage.data.rows import Dataset
from tutelage.data.stages import PURPOSES
from tutelage.text.tokenizer import Tokenizer

SHOWN_ROWS = 2
SHOWN_CHARACTERS = 300  # of each trained or untrained stretch


@dataclass(frozen=True)
class Inspection:
    dataset: Dataset
    encoded: Encoded
    tokenizer: Tokenizer

    def __str__(self) -> str:
        examples = self.encoded.examples
        lines = [*self.dataset.understood, f"Usable: {count(len(self.encoded.distinct_rows()), 'row')}."]
        kinds = Counter(row.kind for row in self.encoded.distinct_rows())
        lines += [f"  {count(rows, 'row')}: {PURPOSES[kind]}." for kind, rows in kinds.items()]
        if examples:
            lines.append(_length_stats("Tokens in a row", [len(example.tokens) for example in examples]))
            lines.append(_length_stats("Trained tokens", [len(example.targets) for example in examples]))
        lines += self.encoded.notes() + list_unusable(self.dataset.unusable + self.encoded.unusable)
        for row, example in zip(self.encoded.rows[:SHOWN_ROWS], examples, strict=False):
            lines += ["", f"{row.place}, with trained tokens in [[double brackets]]:", self._marked(example)]
        return "\n".join(lines)

    def _marked(self, example: Example) -> str:
        targets, parts = set(example.targets), []
        for trained, indices in groupby(range(len(example.tokens)), targets.__contains__):
            text = self.tokenizer.decode(example.tokens[index] for index in indices)
            if len(text) > SHOWN_CHARACTERS:
                text = f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
            parts.append(f"[[{text}]]" if trained else text)
        return "".join(parts).rstrip("\n")


def _length_stats(title: str, lengths: list[int]) -> str:
    median = statistics.median_low(lengths)
    return f"{title}: least {min(lengths):,}, median {median:,}, most {max(lengths):,}; {sum(lengths):,} in all."
