"""Signs that a run is gaming its reward. Each gives the reason to stop, or None."""

import reprlib
from collections import Counter

from tutelage.console import Reporter
from tutelage.data.split import prompt_key
from tutelage.rl.rewards import Rewards
from tutelage.rl.rollouts import Rollout

MIN_ANSWERS, MIN_PROMPTS = 8, 2  # fewer may agree by chance, or by right
LABEL_WORDS = 6


def strayed(kl: float | None, max_kl: float) -> str | None:
    if kl is None or not 0 < max_kl < kl:
        return None
    return (
        f"the KL from the starting model reached {kl:.3g} nats an answer, over --max-kl {max_kl:g}. "
        "Raise --kl to hold the model closer; --max-kl 0 turns this guard off"
    )


def collapsed(rollouts: list[Rollout], rewards: Rewards, max_same: float, reporter: Reporter) -> str | None:
    episodes = (rollout.episode for rollout in rollouts)
    said = [episode.transcript.strip() or episode.thought for episode in episodes]  # a thought may have been cut off
    [(answer, times)] = Counter(said).most_common(1)
    alike = [rollout for rollout, text in zip(rollouts, said, strict=True) if text == answer]
    prompts = len({prompt_key(rollout.row) for rollout in alike})
    if not max_same or times < max(MIN_ANSWERS, max_same * len(rollouts)) or prompts < MIN_PROMPTS:
        return None
    if _is_label(answer, rollouts, rewards):
        return None
    # The reason is stored with the model, so only this message quotes the user's data.
    reporter.say(f"The repeated answer is {reprlib.repr(answer)}.")
    return (
        f"the answers have collapsed: {times} of {len(rollouts)}, to different prompts, are the same. "
        "Mend the reward or raise --kl; --max-same 0 turns this guard off"
    )


def _is_label(answer: str, rollouts: list[Rollout], rewards: Rewards) -> bool:
    """Whether the answer is a row's right one, or a few words for which a check pays more than for nonsense."""
    if any(rollout.row.expected == answer for rollout in rollouts):
        return True
    words = answer.split()
    if not 0 < len(words) == len(set(words)) <= LABEL_WORDS:
        return False
    nonsense = " ".join("z" * len(word) for word in words)
    return rewards.prefers(answer, nonsense, [rollout.row for rollout in rollouts])
