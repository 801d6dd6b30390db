"""Evaluation against a teacher: that of example answers, and KL(teacher || model) at their tokens."""

from collections.abc import Sequence

import torch

from tutelage.backends import choose_device
from tutelage.console import Reporter
from tutelage.data.examples import choose_max_length, encode_rows
from tutelage.data.rows import Row
from tutelage.distributed.placement import Placement
from tutelage.errors import UserError
from tutelage.evals.answers import run_answers
from tutelage.evals.report import EvalReport
from tutelage.evals.runner import chunks
from tutelage.formats.hf_model import load_config, load_model
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Model, locate
from tutelage.models.packed import hidden_at_targets
from tutelage.options import EvalOptions, is_on
from tutelage.train.divergence import Divergence
from tutelage.train.teacher import Teacher, same_tokens


@torch.no_grad()
def evaluate_teacher_kl(
    model: Model, rows: list[Row], options: EvalOptions, reporter: Reporter, training: Sequence[Row] = ()
) -> EvalReport:
    """For the KL, the teacher and the baseline read the model's own token ids, and all three run in fp32."""
    assert options.teacher
    sources = [locate(each) for each in (options.teacher, model, options.against) if each]
    encoder, device = load_encoder(sources[1]).with_system(options.system), choose_device(options.device)
    encoder = encoder.with_thinking(is_on(options.thinking))
    if other := next((source.name for source in sources if not same_tokens(encoder, load_encoder(source))), None):
        raise UserError(f"{other} has another tokenizer than {sources[1].name}, so their tokens cannot be compared.")
    length = choose_max_length(options.max_length, min(load_config(source).max_seq_len for source in sources))
    encoded = encode_rows(rows, encoder, length).announce("held-out", reporter)
    owner = dict(zip(map(id, encoded.examples), encoded.places_in(rows), strict=True))
    teacher = Teacher(sources[0], encoder.tokenizer.size, device, torch.float32)
    students = [load_model(source).requires_grad_(False).to(device) for source in sources[1:]]
    for student in students:
        student.compute_in(torch.float32)

    loss, counts = Divergence(teacher.head), [0.0] * len(rows)
    sums = [[0.0] * len(rows) for _ in students]
    for chunk in chunks(len(encoded.examples), reporter):
        for batch in Placement(students[0]).batches(encoded.examples[chunk]):
            indices = [owner[id(example)] for example in batch.examples]
            teacher_hidden, targets = batch.by_example(teacher.hidden(batch)), batch.by_example(batch.targets)
            for kl, student in zip(sums, students, strict=True):
                head = student.lm_head(torch.float32)
                for at, hidden in enumerate(batch.by_example(hidden_at_targets(student, batch))):
                    kl[indices[at]] += loss(hidden, head, teacher_hidden[at], targets[at]).item()
            for index, example in zip(indices, batch.examples, strict=True):
                counts[index] += len(example.targets)
    del teacher, students
    results = run_answers(model, rows, options, reporter, training=training)
    for outputs, kl in zip((results.new, results.old), sums, strict=False):
        for i in filter(counts.__getitem__, outputs):
            outputs[i].values |= {"kl": kl[i], "kl_tokens": counts[i]}
    return EvalReport.of("answers", results)
