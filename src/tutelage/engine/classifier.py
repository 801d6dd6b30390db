"""The probability of each label of a label model.

The labels' tokens form a trie. At each fork, the logits of the tokens that may follow are divided by the temperature
and normalised. A label's probability is the product along its path, so a token with no rival costs no forward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tutelage.batch import common_length
from tutelage.engine.reply import Reply
from tutelage.engine.sampling import BROKEN, Sampler, SamplingParams
from tutelage.errors import UserError
from tutelage.text.chat import ChatEncoder
from tutelage.text.probes import QUESTION

ROUND = 64  # forks that are read together
MIN_MASS = 1e-3  # a fork that is less likely is not explored, and its labels share its probability equally

type Probabilities = dict[str, float]
type NextToken = Callable[[list[int], Sampler], Reply]  # a reply of one token to a prompt, not yet started


class Node(NamedTuple):
    prefix: list[int]  # the tokens that all its labels start with
    labels: list[str]
    children: dict[int, "Node"]  # by the next token; empty for a leaf


class LogitReader(Sampler):
    """Keeps the logits of a fork's tokens, in the order of its children."""

    def __init__(self, fork: Node) -> None:
        super().__init__(SamplingParams())
        self._tokens, self.logits = list(fork.children), np.empty(0)

    def __call__(self, logits: np.ndarray) -> int:
        self.logits = logits[self._tokens].astype(np.float64)
        if not np.isfinite(self.logits).all():
            raise UserError(BROKEN)
        return self._tokens[0]


class Classifier:
    """`temperature` is None for a model that was never calibrated."""

    def __init__(
        self, encoder: ChatEncoder, labels: Sequence[str], temperature: float | None, next_token: NextToken
    ) -> None:
        spellings = sorted((_tokens_of(encoder, label), label) for label in set(labels))
        self.root, self.longest = _trie(spellings), max(len(tokens) for tokens, _ in spellings)
        self.temperature, self._next_token = temperature, next_token

    def read(self, prompt: list[int], fork: Node) -> tuple[Reply, LogitReader]:
        """The reader has the fork's logits once the reply has been run."""
        return self._next_token(prompt + fork.prefix, reader := LogitReader(fork)), reader

    def path(self, label: str) -> Iterator[tuple[Node, int]]:
        """Each fork on the way to a label, and the place of the child that leads there."""
        node = self.root
        while children := list(node.children.values()):
            place = next(i for i, child in enumerate(children) if label in child.labels)
            yield node, place
            node = children[place]


class Classification:
    """Explores the trie for some prompts. The caller runs each of `rounds`, so that a server can use its own loop."""

    def __init__(self, classifier: Classifier, prompts: Sequence[list[int]]) -> None:
        self._classifier, self._prompts = classifier, prompts
        self.is_calibrated = classifier.temperature is not None
        self._found: list[Probabilities] = [{} for _ in prompts]

    def rounds(self) -> Iterator[list[Reply]]:
        """Replies to run to their ends before asking for more. Depth first, while a prompt is in the prefix cache."""
        forks: list[tuple[int, Node, float]] = []  # a prompt's index, a fork, and the probability of reaching it

        def reach(index: int, node: Node, mass: float) -> None:
            if node.children and mass >= MIN_MASS:
                forks.append((index, node, mass))
            else:
                self._found[index] |= dict.fromkeys(node.labels, mass / len(node.labels))

        for index in range(len(self._prompts)):
            reach(index, self._classifier.root, 1.0)
        while taken := forks[-ROUND:]:
            del forks[-ROUND:]
            reads = [self._classifier.read(self._prompts[index], fork) for index, fork, _ in taken]
            yield [reply for reply, _ in reads]
            for (index, fork, mass), (_, reader) in zip(taken, reads, strict=True):
                shares = np.exp(log_softmax(reader.logits / (self._classifier.temperature or 1)))
                for child, share in zip(fork.children.values(), shares.tolist(), strict=True):
                    reach(index, child, mass * share)

    def probabilities(self) -> list[Probabilities]:
        """For each prompt, every label, likeliest first."""
        return [dict(sorted(found.items(), key=lambda item: (-item[1], item[0]))) for found in self._found]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def _tokens_of(encoder: ChatEncoder, label: str) -> list[int]:
    """As it was trained. The end token tells a label from a longer one that starts with it."""
    example = encoder.continuation([QUESTION], label)
    tokens = [example.tokens[at] for at in example.targets]
    return tokens if tokens[-1] in encoder.stop_ids else [*tokens, encoder.end_of_text]


def _trie(spellings: list[tuple[list[int], str]]) -> Node:
    """`spellings` are sorted, so the first and the last differ soonest."""
    first, labels = spellings[0][0], [label for _, label in spellings]
    depth = common_length(first, spellings[-1][0])
    groups = groupby(spellings if depth < len(first) else [], lambda spelling: spelling[0][depth])
    return Node(first[:depth], labels, {token: _trie(list(group)) for token, group in groups})
