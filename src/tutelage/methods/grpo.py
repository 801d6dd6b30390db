"""GRPO (Shao et al., 2024): PPO with no critic. An answer's advantage is its standing among those to its prompt.

The KL penalty is a term of the loss. The loss is a mean over the step's tokens, so a long answer is not diluted.
"""

from typing import Any

from tutelage.console import Reporter
from tutelage.distributed.launch import on_ranks
from tutelage.methods.job import Job, Result
from tutelage.methods.online import learn_online
from tutelage.methods.stages import GRPO, Data
from tutelage.options import GrpoOptions
from tutelage.rl.loop import Method
from tutelage.rl.losses import standardised
from tutelage.rl.policy import Minibatch, Policy
from tutelage.rl.rewards import Rewards
from tutelage.rl.toolbox import Toolbox


@on_ranks
def grpo(data: Data, options: GrpoOptions, reporter: Reporter) -> Result:
    return learn_online(Job(GRPO, data, options, reporter), begin)


def begin(job: Job[GrpoOptions], rewards: Rewards, toolbox: Toolbox | None) -> Method:
    options = job.options
    policy = Policy(job.model, rewards, toolbox, options, kl_in_loss=options.kl)

    def learn(minibatches: list[Minibatch]) -> dict[str, Any]:
        useful: list[Minibatch] = []
        for minibatch in minibatches:
            useful.append([])
            for group in minibatch:
                advantages = standardised([policy.final_reward(rollout) for rollout in group])
                for rollout, advantage in zip(group, advantages, strict=True):
                    rollout.example = rollout.example.with_columns(advantage=[advantage] * len(rollout.example.targets))
                if options.kl or advantages.any():  # else its gradient is 0
                    useful[-1].append(group)
        return policy.update(policy.passes([minibatch for minibatch in useful if minibatch]))

    return Method(policy, learn, wants_reference=options.kl > 0)
