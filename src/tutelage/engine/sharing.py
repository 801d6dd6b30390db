"""Loads several models at once, so that adapters of one base share its weights, its KV cache and its batches."""

from collections import defaultdict
from collections.abc import Sequence

from tutelage.backends import BACKENDS, choose_device
from tutelage.console import Reporter, count
from tutelage.engine.llm import LLM
from tutelage.formats.hf_model import load_config, load_updates
from tutelage.formats.hf_text import TokenizerCache, load_encoder
from tutelage.formats.hub import Source
from tutelage.hardware import return_free_memory
from tutelage.models.multi_lora import Updates, takes_adapters
from tutelage.options import LoadOptions


def load_together(sources: Sequence[Source], options: LoadOptions, reporter: Reporter) -> list[LLM]:
    """A model that has nothing to share is loaded by itself. If it is an adapter, that merges it into its base."""
    groups: dict[Source, list[Source]] = defaultdict(list)
    for source in sources:
        groups[source.base or source].append(source)
    shared: dict[Source, LLM] = {}
    for base, members in groups.items():
        if (
            len(members) > 1
            and BACKENDS[choose_device(options.device)].serves_adapters
            and takes_adapters(load_config(base))
        ):
            shared |= _load_on(base, members, options, reporter)
            return_free_memory()  # the adapters as they were read, in fp32, and the tokenizers that were not needed
    return [shared.pop(source) if source in shared else LLM(source, options, reporter) for source in sources]


def _load_on(base: Source, members: list[Source], options: LoadOptions, reporter: Reporter) -> dict[Source, LLM]:
    adapters: dict[Source, Updates] = {}
    for source in members:
        if source.base and (updates := load_updates(source)):
            adapters[source] = updates
        elif source.base:
            reporter.say(
                f"{source.name} is more than plain LoRA on layers, so it has its own copy of {base.short_name}."
            )
    if len(adapters) + (base in members) < 2:
        return {}
    llm, tokenizers = LLM(base, options, reporter, list(adapters.values())), TokenizerCache()
    reporter.say(f"One copy of {base.short_name} serves {count(len(adapters), 'adapter')}.")
    views = {each: llm.with_adapter(index, each, load_encoder(each, tokenizers)) for index, each in enumerate(adapters)}
    return views | {base: llm}
