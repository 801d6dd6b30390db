"""Distillation: a student learns a teacher's next-token distributions (Hinton et al., 2015), or else its answers.

Off-policy, the tokens are the data's or the teacher's. On-policy (Agarwal et al., 2024), they are the student's own.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from tutelage.batch import Example
from tutelage.console import Reporter, count
from tutelage.data.examples import Encoded, encode_rows
from tutelage.data.reader import read
from tutelage.data.rows import Row, cut_off
from tutelage.data.stages import PROMPTS
from tutelage.distributed import world
from tutelage.distributed.launch import on_ranks
from tutelage.distributed.placement import Objective, Placement
from tutelage.engine.clients import Client, EndpointClient, LocalClient, is_endpoint
from tutelage.engine.llm import LLM
from tutelage.engine.sampling import SamplingParams
from tutelage.errors import UserError
from tutelage.evals.answers import evaluate_answers
from tutelage.evals.report import EvalReport
from tutelage.evals.teacher_kl import evaluate_teacher_kl
from tutelage.formats.hf_model import check_head, load_config
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Source, locate
from tutelage.hardware import DTYPES
from tutelage.methods.job import Job, Result, Weights, read_rows
from tutelage.methods.journal import answer_all
from tutelage.methods.stages import DISTILL, Data
from tutelage.options import DistillOptions, EvalOptions, LoadOptions
from tutelage.rl.actor import Actor
from tutelage.train.divergence import Divergence
from tutelage.train.logprobs import negative_log_likelihood
from tutelage.train.memory import parameter_counts
from tutelage.train.plan import Schedule
from tutelage.train.teacher import Teacher, same_tokens

TEMPERATURE = 2.0
_NO_LOGITS = "needs a teacher on this machine that has the student's tokenizer"


@on_ranks
def distill(data: Data, options: DistillOptions, reporter: Reporter) -> Result:
    local = None if is_endpoint(options.teacher) else locate(options.teacher)
    if local:
        check_head(local, scalar=False)
    prompts_only = options.teacher_writes or read(data, reporter=reporter, **options.reading).rows[0].kind == "prompt"
    start = _layers_of(local, options.student_layers) if options.student_layers else None
    options = replace(
        options,
        full=options.full or bool(start and not options.lora_rank),
        teacher=local.name if local else options.teacher,
    )
    job = Job(
        DISTILL,
        read_rows(PROMPTS if prompts_only else DISTILL.kinds, data, options, reporter),
        options,
        reporter,
        start,
    )
    encoder = job.original.for_training(job.chats, options.system)
    logit_teacher = local if local and same_tokens(encoder, load_encoder(local)) else None
    if not logit_teacher and (options.on_policy or not prompts_only):
        cure = "Leave it out" if options.on_policy else "Add --teacher-writes to learn from its answers instead"
        raise UserError(f"{'--on-policy' if options.on_policy else 'Learning from given text'} {_NO_LOGITS}. {cure}.")
    resident = 0  # the bytes of a teacher that stays in memory
    if logit_teacher:
        job.max_length = min(job.max_length, (config := load_config(logit_teacher)).max_seq_len)
        resident = 2 * sum(parameter_counts(config)[:2]) * options.on_policy
    else:
        job.reporter.say(f"The student learns the teacher's answers alone: learning its distributions {_NO_LOGITS}.")
    usual = encoder.with_thinking_budget(128 if options.on_policy else 512)
    limit = min(options.max_tokens or min(usual, job.max_length // 2), job.max_length - 1)
    job.encode(encoder, partial(encode_rows, room=1))
    job.plan(len(job.train.examples), 0, limit * (prompts_only or options.on_policy), resident, max_tokens=limit)

    def train() -> Weights:
        if prompts_only:
            job.train, job.held = world.from_leader(partial(_with_teachers_answers, job, local))
        return _train(job, logit_teacher)

    def evaluate(model: Path, rows: list[Row], comparison: EvalOptions, reporter: Reporter) -> EvalReport:
        if not logit_teacher:
            return evaluate_answers(model, rows, comparison, reporter, training=job.train.distinct_rows())
        comparison = replace(comparison, teacher=options.teacher, max_length=job.max_length)
        return evaluate_teacher_kl(model, rows, comparison, reporter, job.train.distinct_rows())

    return job.run(train, evaluate, [local] if local else [])


def _layers_of(teacher: Source | None, wanted: int) -> Source:
    """Evenly spaced layers, the first and the last among them."""
    if teacher is None or wanted >= (depth := len(load_config(teacher).layers)):
        raise UserError("--student-layers needs a teacher on this machine that has more layers than that.")
    return replace(teacher, layers=tuple(round(i * (depth - 1) / max(1, wanted - 1)) for i in range(wanted)))


def _with_teachers_answers(job: Job[DistillOptions], local: Source | None) -> tuple[Encoded, Encoded]:
    """The rows to train on and to hold out. On-policy, only the second need answers."""
    options, held = job.options, job.held.distinct_rows()
    assert options.max_tokens
    client: Client
    if local:
        teacher = LLM(local, LoadOptions(device=options.device), job.reporter)
        teacher.encoder = teacher.encoder.with_thinking(job.encoder.thinks)  # it thinks if the student is to
        client = LocalClient(teacher, reads_calls=True)
    else:
        client = EndpointClient(options.teacher, options.teacher_model, "--teacher-model", job.reporter)
    prompts = held + ([] if options.on_policy else job.train.distinct_rows())
    system = [{"role": "system", "content": options.system}] if options.system else []
    asked = [
        row if row.messages[0]["role"] == "system" else replace(row, messages=system + row.messages) for row in prompts
    ]
    answers = answer_all(
        client,
        asked,
        job.folder.private / "teacher/answers.jsonl",
        options.max_tokens,
        0,
        options.seed,
        reporter=job.reporter,
    )

    rows: list[list[Row]] = [[], []]
    for number, (row, answer) in enumerate(zip(prompts, answers, strict=True)):
        if answer.text.strip() or answer.calls:
            turn = answer.message()
            context = [message | {"weight": 0} for message in row.messages]
            rows[number >= len(held)].append(replace(row, messages=[*context, turn], unfinished=cut_off(turn)))
    if silent := len(prompts) - sum(map(len, rows)):
        job.reporter.say(f"Left out: {count(silent, 'prompt')} that the teacher did not answer.")
    if not (rows[1] or options.on_policy):
        raise UserError("The teacher answered none of the prompts.")
    unseen, train = (encode_rows(own, job.encoder, job.max_length) for own in rows)
    return job.train if options.on_policy else train.announce("training", job.reporter), unseen


def _train(job: Job[DistillOptions], logit_teacher: Source | None) -> Weights:
    options, examples, held = job.options, job.train.examples, job.held.examples
    objective: Objective = negative_log_likelihood
    if logit_teacher:
        teacher = Teacher(logit_teacher, job.encoder.tokenizer.size, options.device, DTYPES[options.precision])
        if options.on_policy:
            loss = Divergence(teacher.head, options.temperature or 1.0, reverse=True)
        else:
            loss = Divergence(teacher.head, options.temperature or TEMPERATURE, options.hard_weight)
            cached = world.prepared(
                cache := job.folder.private / "teacher",
                partial(teacher.precompute, held + examples, cache, job.reporter),
            )
            held, examples = cached[: len(held)], cached[len(held) :]
        objective = partial(teacher.objective, loss=loss)
    job.schedule = Schedule(len(examples), len(held), options)  # of the rows that the teacher has answered
    model = job.model.trainable()
    take = _on_policy_samples(job, model) if options.on_policy else partial(job.schedule.take, examples)
    return job.fit(model, objective, take, lambda: held)


def _on_policy_samples(job: Job[DistillOptions], placement: Placement) -> Callable[[int], list[Example]]:
    """The student answers each row's prompt, or goes on from the first quarter of its text."""
    options = job.options
    actor = Actor(placement, options, int8=placement.model.backend.prefers_int8 or options.zero == 3)
    assert options.max_tokens
    limit = options.max_tokens

    def prompt(row: Row, example: Example) -> tuple[Row, Example]:
        quarter = example.tokens[: 1 + len(example.tokens) // 4]
        tokens = job.encoder.prompt(row.prompt, row.tools) if row.messages else quarter
        return row, Example(tokens[: max(1, job.max_length - limit)], [])

    def take(step: int) -> list[Example]:
        prompts = [prompt(job.train.rows[i], job.train.examples[i]) for i in job.schedule.indices(step)]
        sampling = SamplingParams(seed=hash((options.seed, step)))
        return [rollout.example for rollout in actor.answer(step - 1, job.encoder, prompts, limit, sampling)]

    return take
