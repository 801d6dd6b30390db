"""Writes v1.zip: a user's project folder, as commit e6e4700 leaves it. Run it with that commit's `src` on PYTHONPATH.

base/, teacher/, *.jsonl   tiny random models, and the rows
stopped/STAGE              a run of two steps, as it was after the first
desk/, desk-2/             a finished run, and the model that `improve` made of it
int8/, int4/               quantized folders
workspaces/desk/           ratings of desk, and the promotion of desk-2
expected/                  what that commit went on to compute from all these
"""

import json
import os
import shutil
from pathlib import Path

import tokenizers
import torch
import transformers
from tutelage.feedback.switches import Switches

import tutelage
from tutelage.feedback.entries import Entries, Entry
from tutelage.feedback.workspace import Workspace
from tutelage.train.trainer import Trainer

ARCHIVE = Path(__file__).resolve().with_name("v1")
PROJECT = Path("/srv/project")  # run.json and the database hold absolute paths, which the tests change
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ROWS = {
    "text": lambda prompt: {"text": f"{prompt} Ride on, and mind the road."},
    "answers": lambda prompt: {"prompt": prompt, "completion": "Ride."},
    "pairs": lambda prompt: {"prompt": prompt, "chosen": "Ride.", "rejected": "No."},
    "thumbs": lambda prompt: {"prompt": prompt, "completion": "Ride.", "label": prompt < "Bike 3"},
    "prompts": lambda prompt: {"prompt": prompt},
}
USUAL = {"steps": 2, "save_every": 1, "batch_size": 2, "precision": "fp32"}
LORA = USUAL | {"model": "base", "lora_rank": 2, "eval_rows": 0}
RL = LORA | {"reward": "regex:[a-m]", "max_tokens": 4, "group_size": 4, "rollouts": "exact"}
NEW = USUAL | {"depth": 1, "vocab_size": 300, "max_length": 16, "eval_rows": 0}
RUNS = {
    "sft": ("sft", "answers.jsonl", LORA | {"eval_rows": 2}),
    "sft-full": ("sft", "answers.jsonl", USUAL | {"model": "base", "full": True, "eval_rows": 0}),
    "reward": ("reward", "pairs.jsonl", LORA),
    "dpo": ("dpo", "pairs.jsonl", LORA),
    "kto": ("kto", "thumbs.jsonl", LORA),
    "ppo": ("ppo", "prompts.jsonl", RL),
    "grpo": ("grpo", "prompts.jsonl", RL),
    "distill": ("distill", "prompts.jsonl", LORA | {"teacher": "teacher", "max_tokens": 4}),
    "pretrain": ("pretrain", "text.jsonl", NEW),
    "improve": ("improve", "base", USUAL | {"workspace": "workspaces/base", "lora_rank": 2}),
}


def make_model(folder, seed):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet, markers = tokenizers.pre_tokenizers.ByteLevel.alphabet(), ["<|im_start|>", "<|im_end|>"]
    backend.train_from_iterator([], tokenizers.trainers.BpeTrainer(special_tokens=markers, initial_alphabet=alphabet))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=markers[1])
    tokenizer.chat_template = CHATML
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": 128, "tie_word_embeddings": True}
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(eos_token_id=1, bos_token_id=None, initializer_range=0.2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def rate(model):
    workspace = Workspace(f"workspaces/{model}")
    yes, no = ({"role": "assistant", "content": text} for text in ("Ride.", "No."))
    kinds = [
        {"answer": no, "correction": "Ride."},
        {"answer": yes, "rating": "up"},
        {"answer": no, "rating": "down"},
        {"answer": yes, "rejected": no},
    ]
    for number in range(12):
        asked = [{"role": "user", "content": f"Bell {number}?"}]
        Entries(workspace).save(Entry(model, asked, None, completion_id=f"chatcmpl-{number}", **kinds[number % 4]))
    return workspace


def stop_after_one_step(name, stage, data, options):
    out, update = Path("running", name), Trainer.update

    def copy_first(trainer, *arguments):
        if trainer.step == 1 and not Path("stopped", name).exists():
            shutil.copytree(out, Path("stopped", name))
        return update(trainer, *arguments)

    Trainer.update = copy_first
    getattr(tutelage, stage)(data, out=out, **options)
    Trainer.update = update
    shutil.copy(out / "checkpoints/step-00000002.safetensors", f"expected/{name}.safetensors")


def main():
    (PROJECT / "expected").mkdir(parents=True)
    os.chdir(PROJECT)
    make_model("base", 0)
    make_model("teacher", 1)
    for name, row in ROWS.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row(f"Bike {number}?")) + "\n" for number in range(8)))
    rate("base")
    for name, run in RUNS.items():
        stop_after_one_step(name, *run)
    shutil.rmtree("running")

    desk = LORA | {"eval_rows": 2, "keep": 1}
    verdict = tutelage.sft("answers.jsonl", out="desk", **desk).verdict
    workspace = rate("desk")
    tutelage.improve("desk", workspace=workspace.folder, out="desk-2", **USUAL | {"lora_rank": 2, "keep": 1, "lr": 0.1})
    Switches(workspace).promote(str(PROJECT / "desk"), str(PROJECT / "desk-2"))
    for quant in "int8", "int4":
        tutelage.quantize("desk", out=quant, quant=quant, calibration_tokens=1024)
    answers = {
        name: tutelage.load(name, quant="none").chat("Bike 9?", temperature=0, max_tokens=12)
        for name in ("desk", "desk-2", "int8", "int4")
    }
    entries = [entry.as_json() for entry in Entries(workspace).required()]
    expected = {"runs": RUNS, "desk": desk, "verdict": str(verdict), "answers": answers, "entries": entries}
    Path("expected/results.json").write_text(json.dumps(expected, indent=1))
    shutil.make_archive(str(ARCHIVE), "zip")
    shutil.rmtree(PROJECT)


if __name__ == "__main__":
    main()
