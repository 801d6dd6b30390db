"""The peer for training: TRL. For each group of settings, prints an epoch's time or, in RL, a step's after the first.

python benchmarks/trl_peer.py STAGE ROWS.jsonl MODEL '{"dtype": "bfloat16", "per_device_train_batch_size": 8}' ...
"""

import gc
import json
import math
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
import scripted_episodes
import trl
from common import ANSWER_TOKENS, GROUP
from datasets import Dataset
from peft import LoraConfig
from public_data import read
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

RL_STEPS = 3


def _lora(task: str = "CAUSAL_LM") -> LoraConfig:
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type=task)


def _trainer(stage: str, rows: list[dict], name: str, dtype: str, steps: int, settings: dict) -> object:
    full, scripted = settings.pop("full", False), settings.pop("scripted_tools", False)

    def writer() -> object:
        """Weights that are trained stay in fp32 under bf16, as ours do: small updates would round away."""
        return AutoModelForCausalLM.from_pretrained(name, dtype="float32" if full else dtype)

    def scorer(path: str = name) -> object:
        return AutoModelForSequenceClassification.from_pretrained(path, dtype=dtype, num_labels=1)

    if stage == "ppo":
        from trl.experimental.ppo import PPOConfig, PPOTrainer

        tokenizer, reward = AutoTokenizer.from_pretrained(name, padding_side="left"), settings.pop("reward")
        tokenizer.pad_token = "<|endoftext|>"  # its own is also the end of a turn, which TRL would mask
        ids = [tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)["input_ids"] for row in rows]
        settings |= {"total_episodes": steps * len(rows), "num_ppo_epochs": 1, "num_sample_generations": 0}
        config = PPOConfig(
            response_length=ANSWER_TOKENS, temperature=1.0, **settings
        )  # no stop token, so none ends early
        prompts = Dataset.from_dict({"input_ids": ids})
        return PPOTrainer(
            config, tokenizer, writer(), None, scorer(reward), prompts, scorer(reward), peft_config=_lora()
        )

    parts = {
        "model": scorer() if stage == "reward" else writer(),
        "peft_config": None if full else _lora("SEQ_CLS" if stage == "reward" else "CAUSAL_LM"),
    }
    if stage == "grpo":
        records = [{"prompt": row["messages"]} for row in rows]
        parts["reward_funcs"] = lambda completions, **_: [float(len(turns[-1]["content"])) for turns in completions]
        settings |= {"num_generations": GROUP, "max_completion_length": ANSWER_TOKENS, "max_steps": steps}
        if scripted:
            parts["tools"], settings["max_completion_length"] = scripted_episodes.TOOLS, 512  # with the results
        else:
            settings |= {"generation_kwargs": {"min_new_tokens": ANSWER_TOKENS}}
    elif stage == "pretrain":
        records = rows
    elif stage == "sft":
        records = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]
    else:
        records = [
            {"prompt": row["messages"]}
            | {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
            for row in rows
        ]
    title = {"reward": "Reward", "pretrain": "SFT"}.get(stage, stage.upper())
    config = getattr(trl, f"{title}Config")(**({} if stage == "grpo" else {"max_length": 2048}) | settings)
    trainer = getattr(trl, f"{title}Trainer")(args=config, train_dataset=Dataset.from_list(records), **parts)
    if scripted:
        scripted_episodes.for_trl(trainer, name)
    return trainer


def seconds(stage: str, rows: list[dict], model: str, settings: dict) -> float:
    """A trial is given up, and takes for ever, once it is slower than its `limit`."""
    ends, steps, limit = [], settings.pop("rl_steps", RL_STEPS), settings.pop("limit", math.inf)

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as out:
        usual = {"output_dir": out, "use_cpu": True, "gradient_checkpointing": False, "num_train_epochs": 1}
        usual |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "learning_rate": 1e-4}
        trainer = _trainer(stage, rows, model, settings.pop("dtype"), steps, usual | settings)
        trainer.add_callback(Clock)
        start = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, limit if limit < math.inf else 0)
        try:
            trainer.train()
        except (TimeoutError, ValueError, RuntimeError) as error:  # too slow, cannot pack this model, out of memory
            print(repr(error), file=sys.stderr)
            ends[:] = start, math.inf
        signal.setitimer(signal.ITIMER_REAL, 0)
    del trainer
    gc.collect()  # so that one trial's model is no part of the next one's memory
    return (ends[-1] - ends[0]) / (steps - 1) if stage in ("ppo", "grpo") and steps > 1 else ends[-1] - start


def _give_up(*_: object) -> None:
    raise TimeoutError


def main(stage: str, path: str, model: str, *trials: str) -> None:
    rows = read(Path(path))
    resource.setrlimit(resource.RLIMIT_DATA, (int(0.7 * psutil.virtual_memory().total),) * 2)  # an error, not a kill
    if stage not in ("ppo", "grpo"):
        seconds(stage, rows[:1], model, json.loads(trials[0]))  # warms the libraries up
    signal.signal(signal.SIGALRM, _give_up)
    times = []
    for trial in trials:
        times.append(seconds(stage, rows, model, {"limit": min(times, default=math.inf)} | json.loads(trial)))
    print(json.dumps({"seconds": times}))


if __name__ == "__main__":
    main(*sys.argv[1:])
