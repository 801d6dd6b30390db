"""The options of the commands that train."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tutelage.errors import UserError
from tutelage.options.base import (
    DEFAULT_MODEL,
    DataOptions,
    Device,
    FolderOptions,
    Paths,
    Precision,
    RolloutOptions,
    Thinking,
    WorkspaceOptions,
)


@dataclass(frozen=True, kw_only=True)
class FitOptions(FolderOptions):
    epochs: int | None = None
    """Passes over the data. Default: several for a few hundred rows, down to 1 for thousands."""
    steps: int | None = None
    """Optimizer steps, in place of --epochs."""
    batch_size: int = 8
    """Rows in an optimizer step. They are cut into micro-batches automatically."""
    lr: float | None = None
    """The peak learning rate. Default: chosen by the stage, the method and the model's width."""
    seed: int = 0
    """Decides the sample, the held-out rows, the order and the starting adapter."""
    lora_rank: int | None = None
    """The rank of the LoRA update: higher can learn more, and takes more memory. Default: 16."""
    full: bool = False
    """Train every weight, in place of LoRA."""
    quant: Literal["none", "int8", "int4"] = "none"
    """Keep the frozen weights quantized while training (QLoRA)."""
    precision: Precision = "auto"
    """The type of the matrix products. auto takes a 16-bit one only where the hardware has it."""
    device: Device = "auto"
    """Where to train."""
    saver: Literal["auto", "none", "compress", "checkpoint"] = "auto"
    """Saves memory: compress keeps activations in 8 bits; checkpoint computes them twice, as auto does if it must."""
    micro_batch: int | None = None
    """Tokens that are computed at once. Default: the fastest number that fits."""
    memory: float | None = None
    """The gigabytes that training may take. Default: all that the device has."""
    compile: bool = False
    """Fuse the layers' norms and MLPs with torch.compile. It pays in a long run on a GPU."""
    dp: int | None = None
    """Data parallelism: processes that each take a share of a batch. Default: 1, or under torchrun all those left."""
    zero: Literal[0, 1, 2, 3] = 0
    """What the --dp processes share out: 1 the optimizer's state, 2 also the gradients, 3 also the weights."""
    tp: int = 1
    """Tensor parallelism: processes that share each layer's heads and hidden units."""
    pp: int = 1
    """Pipeline parallelism: processes that each take a run of the layers."""
    dropout: float | None = 0.0
    """The dropout rate on the embedding and on each sublayer's output."""
    save_every: int | None = None
    """Steps between checkpoints. Default: one every five minutes."""
    keep: int = 2
    """How many checkpoints to keep."""
    resume: bool = False
    """Go on from the last checkpoint in --out."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, under --out."""

    @property
    def resumes(self) -> bool:
        return self.resume

    def __post_init__(self) -> None:
        super().__post_init__()
        for names in ("epochs", "steps"), ("full", "lora_rank"), ("resume", "overwrite"):
            self._one_of(*names)
        if self.full and self.quant != "none":
            raise UserError("--quant freezes the weights, so it needs LoRA. Leave out --full or --quant.")
        if self.quant != "none" and (self.zero == 3 or self.tp > 1):
            raise UserError("--zero 3 and --tp cannot cut quantized weights. Leave out --quant, or use --pp.")
        if self.pp > 1 and self.zero > 1:
            raise UserError("--zero 2 and 3 would talk in every micro-batch of a pipeline. With --pp, use --zero 1.")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(FitOptions, DataOptions):
    model: str = DEFAULT_MODEL
    """The model to start from: a Hugging Face name or a folder."""
    max_rows: int | None = None
    """Train on a random sample of this many rows."""
    eval_data: str | Path | None = None
    """A file of held-out rows, in place of a split of the training data."""
    eval_rows: int | None = None
    """How many rows to hold out; 0 turns evaluation off. Default: a tenth, up to 200."""
    patience: int | None = None
    """Stop after this many evaluations with no new best. Default: 3; never (0) for a small task or RL with --steps."""


@dataclass(frozen=True, kw_only=True)
class SftOptions(TrainOptions):
    augment: bool = False
    """Add typing mistakes to user turns, new ones in each epoch."""
    recombine: float | None = None
    """The share of rows remade from parts of others. Default: 0.6 for a few hundred stock replies, records or calls."""
    replay: float | None = None
    """General rows to mix in for each of yours, against forgetting. Default: 0.25, or 0 for labels and JSON records."""
    decline: str | None = None
    """Teach the model to give this answer to whatever is outside the subject of your rows, or your documents."""
    teacher: str | None = None
    """With documents as the data: the model that writes questions on them, or an OpenAI-compatible endpoint."""
    teacher_model: str | None = None
    """The teacher's name at its endpoint, if that has several."""
    documents: Paths = ()
    """With questions and answers as the data: documents or folders, from which to learn to answer them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._one_of("teacher", "documents")
        for name in "augment", "recombine", "replay", "eval_data":
            self._one_of("teacher" if self.teacher else "documents", name)
        if self.decline is not None and not self.decline.strip():
            raise UserError('--decline is empty. Give the words to answer with, such as "I only help with orders."')
        if self.decline and self.replay == 0:
            raise UserError("--decline is learned from general rows, so it needs a --replay above 0.")


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(TrainOptions):
    model: str = ""
    """A model to go on training, in place of a new one."""
    batch_size: int = 4
    """Rows in an optimizer step. They are cut into micro-batches automatically."""
    preset: Literal["classic", "gpt2", "llama", "deepseek"] | None = None
    """The new model's architecture. Default: llama."""
    depth: int | None = None
    """The new model's layers. Its width is 32 times this. Default: from 4 for 1 MB of text to 8 for 256 MB."""
    vocab_size: int | None = None
    """The tokens in the new model's vocabulary. Default: from 1,024 for 1 MB of text to 16,384."""
    optimizer: Literal["muon", "adamw"] | None = None
    """What updates the weights. Default: muon for a new model, adamw for an existing one."""
    max_length: int | None = None
    """Tokens in a row, which is also a new model's context. Default: 64 times the depth; 512 with --model."""
    dropout: float | None = None
    """The dropout rate on the embedding and on each sublayer's output. Default: 0, or 0.1 for classic."""
    system: str | None = None
    """Not for plain text: give it to `tutelage sft`."""
    thinking: Thinking | None = None
    """Not for plain text: give it to `tutelage sft`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "preset", "depth", "vocab_size":
            self._one_of("model", name)
        if not self.model and (self.lora_rank or self.quant != "none"):
            raise UserError("--lora-rank and --quant freeze weights, so they need a --model that has learned some.")
        for name in "system", "thinking":
            if getattr(self, name):
                raise UserError(f"--{name} is for conversations. Give it to `tutelage sft`.")
        if self.optimizer == "muon" and (self.zero or self.tp > 1):
            raise UserError("--optimizer muon needs whole matrices, which --zero and --tp cut. Use adamw.")
        if self.optimizer == "muon" and self.model and not self.full:
            raise UserError("--optimizer muon trains whole matrices. Add --full.")


@dataclass(frozen=True, kw_only=True)
class DistillOptions(TrainOptions):
    teacher: str
    """The model to learn from, or the address of an OpenAI-compatible endpoint."""
    teacher_model: str | None = None
    """The teacher's name at its endpoint, if that has several."""
    student_layers: int | None = None
    """Make the student of this many of the teacher's own layers, in place of --model. All its weights are trained."""
    temperature: float | None = None
    """Softens both models' distributions. Default: 2, or 1 with --on-policy."""
    hard_weight: float = 0.1
    """The share of the loss that is on the rows' own tokens. On-policy there is none."""
    on_policy: bool = False
    """The student writes the answers, and the teacher grades each of their tokens."""
    teacher_writes: bool = False
    """The teacher answers the prompts, even of rows that have answers. Bare prompts need no flag."""
    max_tokens: int | None = None
    """The most tokens in a written answer. Default: 512, or 128 with --on-policy; more with --thinking on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.student_layers and self.model not in (DEFAULT_MODEL, self.teacher):
            raise UserError("--student-layers makes the student from the teacher. Leave out --model.")


@dataclass(frozen=True, kw_only=True)
class PreferenceOptions(TrainOptions):
    beta: float = 0.1
    """How hard the model is held to the starting one: lower lets it move further."""


@dataclass(frozen=True, kw_only=True)
class ImproveOptions(FitOptions, WorkspaceOptions):
    promote: bool = False
    """If the new model is better, have the workspace's server switch to it."""
    beta: float = PreferenceOptions.beta
    """How hard comparisons and thumbs hold the model to the current one."""
    max_length: int | None = None
    """Cut conversations to this many tokens. Default: 2,048, or the model's context if that is less."""
    thinking: Thinking | None = None
    """Whether a model that can think does so before it answers. Default: as it was tuned."""


@dataclass(frozen=True, kw_only=True)
class RlOptions(RolloutOptions, TrainOptions):
    epochs: int | None = None
    """Passes over the prompts, in place of --steps."""
    steps: int | None = None
    """Rounds of answering and learning. Default: until held-out reward stops rising; at most 60 (ppo) or 100 (grpo)."""
    dropout: float | None = 0.0
    """Not for RL, where the model that learns must be the one that answers."""
    batch_size: int = 4
    """Prompts in a step."""
    group_size: int = 8
    """Answers to each prompt."""
    kl: float = 0.0
    """The weight of the KL penalty, which holds the model to the starting one."""
    max_kl: float = 60.0
    """Stop when the KL from the starting model passes this, in nats an answer; 0 never does."""
    max_same: float = 0.9
    """Stop when this share of a step's answers are one text; 0 never does."""
    unfinished_penalty: float | None = None
    """Taken from the reward of an answer that --max-tokens cut off. Default: 1, or 0 for plain text."""
    ppo_epochs: int = 1
    """Passes over each step's answers."""
    minibatches: int = 1
    """Updates in each pass."""
    clip: float = 0.2
    """How far a step's updates may move a token's probability ratio from 1, and a value from its old one."""
    rollouts: Literal["auto", "int8", "exact"] = "auto"
    """The weights that write the answers. auto is int8 on a CPU, and under --zero 3."""

    @property
    def reuses_answers(self) -> bool:
        """Whether a step has several updates, so that the weights move away from those that answered."""
        return self.ppo_epochs * self.minibatches > 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.reward:
            raise UserError(
                "--reward is needed: a reward model, file.py:function, exact, number, json or regex:PATTERN."
            )
        if self.rubric and self.group_size < 2:
            raise UserError("A judge compares the answers to a prompt, so --rubric needs a --group-size of at least 2.")
        if self.dropout:
            raise UserError("--dropout would make the trained model differ from the one that answers. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class GrpoOptions(RlOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size < 2:
            raise UserError("GRPO compares the answers to a prompt, so --group-size must be at least 2.")


@dataclass(frozen=True, kw_only=True)
class PpoOptions(RlOptions):
    batch_size: int = 32
    """Prompts in a step."""
    group_size: int = 1
    """Answers to each prompt."""
    kl: float = 0.2
    """The starting weight of the KL penalty, which holds the model to the starting one."""
    target_kl: float = 12.0
    """--kl adapts to keep the KL near this, in nats an answer; 0 keeps it fixed."""
    ppo_epochs: int = 2
    """Passes over each step's answers."""
    minibatches: int = 2
    """Updates in each pass."""
    gae_lambda: float = 0.95
    """1 credits each token with all that follows; lower trusts the critic more."""
    full_critic: bool = False
    """Train every weight of the critic, even where the policy has LoRA."""
