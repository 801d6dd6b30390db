"""The peers on a GPU: transformers and PEFT, at the fastest settings that we found."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor


def load(folder: Path, dtype: str = "bfloat16", **settings: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map="cuda", **settings)


def _with_lora(model: Any) -> tuple[Any, torch.optim.Optimizer]:
    """The adapters stay in bf16, which spares PEFT a cast of every input."""
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    return model, torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)


def _update(loss: Tensor, optimizer: torch.optim.Optimizer) -> float:
    """Returns the time at which the step is over."""
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    return time.perf_counter()


def _packed_attention(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **given: Any) -> tuple[Tensor, None]:
    """The FlashAttention 2 that comes with torch, called as transformers' padding-free mode calls flash-attn."""
    edges, longest = [given["cu_seq_lens_q"]] * 2, [given["max_length_q"]] * 2
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return torch.ops.aten._flash_attention_forward(q, k, v, *edges, *longest, 0.0, True, False)[0][None], None


def sft(folder: Path, steps: Sequence[Sequence[int]], fused_loss: bool) -> list[float]:
    """LoRA with Liger's kernels, on rows of these lengths, packed. Liger patches transformers for good."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    apply_liger_kernel_to_qwen3(fused_linear_cross_entropy=True)
    transformers.AttentionInterface.register("packed", _packed_attention)
    model, optimizer = _with_lora(load(folder, attn_implementation="packed"))
    model.train()
    ends = []
    for lengths in steps:
        positions = torch.cat([torch.arange(length) for length in lengths])[None].cuda()
        ids, edges = torch.randint_like(positions, 1, 300), torch.tensor([0, *lengths]).cumsum(0).int().cuda()
        given = {"position_ids": positions, "cu_seq_lens_q": edges, "max_length_q": max(lengths), "use_cache": False}
        labels = ids.where(positions > 0, -100)
        if fused_loss:
            loss = model(ids, labels=labels, **given).loss
        else:  # it is faster to hold all the logits
            from liger_kernel.transformers.functional import liger_cross_entropy

            loss = liger_cross_entropy(model(ids, **given).logits[0], labels[0].roll(-1))
        ends.append(_update(loss, optimizer))
    return ends


def grpo(folder: Path, prompts: int, group: int, length: int, answers: Sequence[int]) -> list[float]:
    """A step for each length of `answers`: generate, then one policy-gradient update on them all."""
    (model, optimizer), ends = _with_lora(load(folder)), []
    for new in answers:
        ids = torch.randint(1, 300, (prompts, length), device="cuda").repeat_interleave(group, 0)
        settings = {"max_new_tokens": new, "do_sample": True, "top_k": 0, "pad_token_id": 0}
        ids = model.eval().generate(ids, attention_mask=torch.ones_like(ids), **settings)
        logits = model.train()(ids[:, :-1], logits_to_keep=new, use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, -new:].flatten(), reduction="none")
        ends.append(_update((losses.view(len(ids), -1) * torch.randn(len(ids), 1, device="cuda")).mean(), optimizer))
    return ends
