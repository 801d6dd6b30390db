"""Pretraining: minimise -log p(token | the text before it), in a new model or an existing one."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tutelage.batch import Example
from tutelage.console import Reporter, count
from tutelage.data.corpus import Corpus
from tutelage.data.examples import choose_max_length
from tutelage.distributed import world
from tutelage.distributed.launch import on_ranks
from tutelage.evals.report import EvalReport
from tutelage.evals.text import bits_per_byte, continuations, evaluate_text
from tutelage.formats.files import remove
from tutelage.formats.hf_config import parse_config
from tutelage.formats.hf_model import check_head, load_config, save_model
from tutelage.formats.hf_text import load_encoder, save_encoder
from tutelage.formats.hub import Source, locate
from tutelage.formats.presets import new_model, preset_config, recipe_of
from tutelage.hardware import DTYPES
from tutelage.methods.defaults import resolve
from tutelage.methods.job import Result, finish, open_folder
from tutelage.methods.stages import PRETRAIN, Data
from tutelage.options import PretrainOptions
from tutelage.packing import GROUP, round_up
from tutelage.rl.actor import Actor
from tutelage.text.bpe import train_tokenizer
from tutelage.text.chat import ChatEncoder
from tutelage.train.adam import Adam
from tutelage.train.fit import fit
from tutelage.train.folder import RunFolder
from tutelage.train.logprobs import negative_log_likelihood
from tutelage.train.memory import MemoryPlan, parameter_counts, plan_memory
from tutelage.train.muon import Muon
from tutelage.train.plan import MAX_HELD_OUT, Schedule, describe
from tutelage.train.shards import PackedRows, Shards
from tutelage.train.trainable_model import TrainableModel

TOKENIZER_CHARACTERS = 2 * 10**7  # a sample of this size decides the merges
DECAY, BETA2 = 0.1, 0.95
RATES = {"muon": 6e-3, "adamw": 3e-3}  # at a depth of 4


@on_ranks
def pretrain(data: Data, options: PretrainOptions, reporter: Reporter) -> Result:
    folder = open_folder(options, options.model, reporter)
    corpus = Corpus(data, options, reporter, but=folder.out.resolve())
    given = Corpus([options.eval_data], options, reporter) if options.eval_data else None
    if start := locate(options.model) if options.model else None:
        check_head(start, scalar=False)
        config = load_config(start)
        length = choose_max_length(options.max_length or min(512, config.max_seq_len), config.max_seq_len)
        options = replace(options, model=start.name, max_length=length, optimizer=options.optimizer or "adamw")
    else:
        options = _for_new(options, corpus.size)
        config = parse_config(_raw_config(options, options.vocab_size))
    # The number of steps is resolved later, once the corpus is tokenized.
    options = replace(resolve(PRETRAIN, options, config, 1), epochs=options.epochs, steps=options.steps)
    folder.reporter.say(str(plan := plan_memory(config, options, options.max_length or 0)))
    inputs = {"data": corpus.hashes(), "eval_data": given.hashes() if given else {}}

    held: list[Example] = []

    def train() -> None:
        scratch = folder.private / "corpus"
        source = start or world.prepared(scratch, partial(_new_source, scratch, corpus, options))
        held.extend(_train(source, corpus, given, folder, options, plan))
        if world.is_main_process():
            remove(scratch / "start")

    def evaluate() -> EvalReport | None:
        return evaluate_text(folder.path, start, held, options.device, reporter) if held else None

    return finish(folder, PRETRAIN, options, inputs, [start] if start else [], train, evaluate)


def _for_new(options: PretrainOptions, size: int) -> PretrainOptions:
    """Defaults for a new model. Its depth and vocabulary grow with the corpus's size in bytes."""
    scale = max(0, round(math.log(max(size, 1) / 10**6, 4)))  # 0 for 1 MB, 1 for 4 MB, 2 for 16 MB
    preset, depth = options.preset or "llama", options.depth or min(8, 4 + scale)
    optimizer = options.optimizer or ("adamw" if options.zero or options.tp > 1 else "muon")
    return replace(
        options,
        preset=preset,
        depth=depth,
        optimizer=optimizer,
        full=True,
        vocab_size=options.vocab_size or 1024 * 2 ** min(4, scale),
        max_length=options.max_length or 64 * max(depth, 4),
        lr=options.lr or RATES[optimizer] * min(1, 4 / depth) ** 0.5,
        dropout=recipe_of(preset).dropout if options.dropout is None else options.dropout,
    )


def _raw_config(options: PretrainOptions, tokens: int | None) -> dict[str, Any]:
    assert options.preset and options.depth and options.max_length and tokens
    return preset_config(options.preset, options.depth, round_up(tokens, GROUP), options.max_length)


def _new_source(scratch: Path, corpus: Corpus, options: PretrainOptions) -> Source:
    """The new tokenizer and the starting weights, as a model folder that a resumed run finds again."""
    assert options.preset and options.vocab_size
    folder = scratch / "start"
    if not (folder / "config.json").exists():
        tokenizer = train_tokenizer(_sample(corpus), options.vocab_size)
        raw = _raw_config(options, tokenizer.size)
        save_encoder(folder, ChatEncoder(tokenizer, None, []), Source("", folder))
        save_model(folder, new_model(options.preset, raw, options.seed), raw)
    return Source(f"a new {options.preset} model", folder)


def _sample(corpus: Corpus) -> Iterator[str]:
    """Chunks from all over the corpus."""
    seen = taken = 0
    for chunk in corpus:
        if taken <= min(seen * TOKENIZER_CHARACTERS / corpus.size, 4 * TOKENIZER_CHARACTERS):
            taken += len(chunk.text)
            yield chunk.text
        seen += len(chunk.text)


def _train(
    source: Source, corpus: Corpus, given: Corpus | None, folder: RunFolder, options: PretrainOptions, plan: MemoryPlan
) -> list[Example]:
    """Train, save, and return the held-out rows."""
    encoder, config = load_encoder(source), load_config(source)

    def rows_of(name: str, texts: Corpus) -> PackedRows:
        shards = world.prepared(cache := folder.private / "corpus", partial(Shards, cache, name, texts, encoder))
        return PackedRows(shards, options.max_length or 0, options.seed)

    rows = rows_of("train", corpus)
    unseen = rows_of("held", given) if given else rows
    usual = unseen.count if given else min(MAX_HELD_OUT, rows.count // 10)
    held = unseen.hold_out(
        min(usual if options.eval_rows is None else options.eval_rows, unseen.count // (1 if given else 2))
    )
    size = rows.limit(options.max_rows)
    fixed = ["learned.weight"] * recipe_of(options.preset).sinusoids
    options = resolve(
        PRETRAIN, replace(options, model=source.name, preset=None, depth=None, vocab_size=None), config, size
    )
    trainable = TrainableModel(source, encoder, encoder, options, plan=plan, temperature=PRETRAIN.temperature(options))
    schedule = Schedule(size, len(held), options)
    model = trainable.trainable(fixed=fixed)
    weights = parameter_counts(config)[0]
    folder.reporter.say(
        f"{count(weights, 'parameter')} in its layers, and {count(encoder.tokenizer.size, 'token')} in its vocabulary."
    )
    folder.reporter.say(f"Rows of {options.max_length} tokens: {size:,} to train on, {len(held):,} held out.")
    folder.reporter.say(describe(options, schedule, full="Pretraining"))

    def take(step: int) -> list[Example]:
        return rows.take(schedule.epoch(step), schedule.places(step))

    def report(loss: float) -> dict[str, Any]:
        bits, sample = bits_per_byte(loss, held, encoder), ""
        if options.pp == 1:  # with pipeline stages, no rank has all the layers
            [written] = continuations(Actor(model, options, int8=options.zero == 3).at(0), encoder, held[:1])
            sample = written.prompt + written.answer
        folder.reporter.say(f"{bits:.3f} bits a byte.{f' Sample: {sample!r}' * bool(sample)}")
        return {"eval_bits_per_byte": bits, "sample": sample}

    optimizer = partial(Muon, dtype=DTYPES[options.precision]) if options.optimizer == "muon" else Adam
    trainer = fit(
        model, negative_log_likelihood, take, lambda: held, schedule, folder, options,
        optimizer=partial(optimizer, decay=DECAY if options.full else 0.0, beta2=BETA2), report=report,
    )  # fmt: skip
    trainable.save(folder.path, trainer.result())
    return held
