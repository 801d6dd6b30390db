"""Adapters that share a base, against PEFT and against each one alone."""

from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from serving import running
from tiny import chat, random_tokens, their_logits, theirs

import tutelage
from tutelage.console import SILENT
from tutelage.engine.sampling import Sampler
from tutelage.engine.sharing import load_together
from tutelage.formats.hub import locate
from tutelage.options import LoadOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on tied weights and on GPT-2
TOKENS = random_tokens(50)  # several pages, which another adapter must not reuse


def make_adapter(folder, base, **settings):
    torch.manual_seed(settings["r"])
    usual = {"lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(theirs(base), peft.LoraConfig(**usual | settings)).eval()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    return model


def load(folders, quant):
    return load_together(list(map(locate, folders)), LoadOptions(quant=quant, device="cpu"), SILENT)


def logprobs(*llms):
    """Of `TOKENS` under each model, computed in one batch."""
    replies = [llm.continuation(TOKENS, Sampler(llm.sampling()), 1, top_logprobs=0, score_from=1) for llm in llms]
    llms[0].answers(replies)
    return torch.tensor([[output.logprob for output in reply.scored] for reply in replies])


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "gemma4", "qwen3.5"])
def test_each_row_of_a_batch_gets_its_own_adapter(tiny, tmp_path, family):
    base, folders = tiny(family), [tmp_path / "a", tmp_path / "b"]
    layers = {"target_modules": r".*\.(layers|h)\.\d+\..*(proj|c_attn|c_fc|proj_qkv)"}
    references = [make_adapter(folders[0], base, r=4, **layers), theirs(base)]
    references.insert(1, make_adapter(folders[1], base, r=20, use_rslora=True, target_modules=r".*\.1\.mlp\..*proj"))
    wanted = torch.stack([their_logits(each, TOKENS).log_softmax(1)[range(49), TOKENS[1:]] for each in references])
    exact, quantized = (load([*folders, base], quant) for quant in ("none", "int8"))
    assert len({llm.engine for llm in exact}) == len({llm.engine for llm in quantized}) == 1
    torch.testing.assert_close(logprobs(*exact), wanted, atol=5e-4, rtol=0)
    together = logprobs(*quantized)
    distances = (together[:, None] - wanted).abs().mean(2)
    assert (4 * distances.diag() < distances.fill_diagonal_(9).amin(1)).all()
    assert torch.equal(together, torch.cat([logprobs(llm) for llm in quantized]))


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(3)]
    for rank, folder in enumerate(folders, 4):
        make_adapter(folder, tiny(), r=rank)
    return folders


def test_a_server_answers_as_each_adapter_does_alone(adapters, tmp_path):
    question = "Paint it red. " * 6
    alone = [tutelage.load(folder, quant="none").chat(question, max_tokens=12, temperature=0) for folder in adapters]
    with running(adapters, workspace=tmp_path, quant="none") as server, ThreadPoolExecutor(6) as pool:

        def ask(folder):
            settings = {"messages": chat(question), "max_tokens": 12, "temperature": 0}
            return server.client.chat.completions.create(model=folder.name, **settings)

        first = [ask(folder) for folder in adapters]
        again = list(pool.map(ask, adapters * 2))
        assert [each.choices[0].message.content for each in first + again] == alone * 3 and len(set(alone)) == 3
        assert [bool(each.usage.prompt_tokens_details.cached_tokens) for each in first + again] == [0] * 3 + [1] * 6
        assert len({(llm.engine, llm.encoder.tokenizer) for llm in server.models.all()}) == 1


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"target_modules": ["q_proj", "lm_head"]}], ids=str)
def test_an_adapter_that_is_more_than_lora_on_layers_is_merged(adapters, tiny, tmp_path, settings):
    make_adapter(tmp_path, tiny(), r=4, **settings)
    odd, *plain = load([tmp_path, *adapters], "none")
    assert odd.engine is not plain[0].engine is plain[2].engine
    assert torch.equal(logprobs(odd), logprobs(tutelage.load(tmp_path, quant="none")))


def test_a_runs_own_adapters_keep_their_prompts_and_labels(tiny, colours, tmp_path):
    quick = {"model": str(tiny()), "steps": 2, "eval_rows": 0, "precision": "fp32"}
    folder = tutelage.sft(colours, out=tmp_path / "run", system="Name the colour.", **quick).out / "adapter"
    tuned, base = load([folder, tiny()], "none")
    assert tuned.engine is base.engine and not base.classifier
    assert tuned.classify("Paint it red") == pytest.approx(
        tutelage.load(folder, quant="none").classify("Paint it red"), abs=1e-4
    )
