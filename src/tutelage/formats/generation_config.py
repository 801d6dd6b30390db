"""A model's default sampling settings, which its folder keeps in generation_config.json."""

from pathlib import Path
from typing import Any

from tutelage.errors import UserError
from tutelage.formats import version_1
from tutelage.formats.files import read_json, write_json
from tutelage.formats.hub import Source

_APPLIED = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"  # the same five as in vLLM
# Every setting by which transformers chooses tokens. A tuned model inherits none, since its verdict used none.
_DECODING = {*_APPLIED, "do_sample", "typical_p", "top_h", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"}
_DECODING |= {"num_beams", "num_return_sequences", "length_penalty", "early_stopping", "penalty_alpha"}
# As in vLLM's requests: {"choice": [LABEL, ...]} or {"json": SCHEMA}. Our "quoting": [FIELD, ...] narrows any object,
# and our "quoting_arguments": {TOOL: [ARGUMENT, ...]} narrows calls.
_STRUCTURED = "structured_outputs"
_LABEL_TEMPERATURE = "label_temperature"  # calibrates the labels' probabilities, and plays no part in sampling
_DECODING |= {"presence_penalty", "frequency_penalty", _STRUCTURED, _LABEL_TEMPERATURE}


def load_sampling(source: Source) -> dict[str, Any]:
    """The fields of `SamplingParams` that a model's folder sets."""
    config = _read(source)
    settings = {name: config[name] for name in _APPLIED if isinstance(config.get(name), int | float)}
    return settings | {"temperature": 0.0} if config.get("do_sample") is False else settings


def load_generation_config(source: Source) -> dict[str, Any]:
    """The whole file, with the settings that the model is served with."""
    return _read(source)


def load_structured_outputs(source: Source) -> dict[str, Any]:
    """What a label, record or tool model may answer. It is empty for any other model."""
    return _read(source).get(_STRUCTURED) or {}


def load_label_temperature(source: Source) -> float | None:
    """None for a model that was never calibrated."""
    temperature = _read(source).get(_LABEL_TEMPERATURE)
    if temperature is not None and not (isinstance(temperature, int | float) and temperature > 0):
        raise UserError(f"{_LABEL_TEMPERATURE} in the generation_config.json of {source.name} must be above 0.")
    return temperature


def save_label_temperature(folder: Path, temperature: float) -> None:
    """For a run's model, and for its adapter if it has one."""
    for path in folder / "generation_config.json", folder / "adapter/generation_config.json":
        if _STRUCTURED in (config := read_json(path)):
            write_json(path, config | {_LABEL_TEMPERATURE: temperature})


def save_generation_config(
    folder: Path, source: Source, stops: list[int], temperature: float | None, structured: dict[str, Any] | None = None
) -> None:
    """Write the source's settings or, given the `temperature` of a tuned model, those of its evaluation."""
    config = _read(source)
    config.pop("_from_model_config", None)
    if temperature is not None:
        config = _as_evaluated(config, folder, temperature) | ({_STRUCTURED: structured} if structured else {})
    write_json(folder / "generation_config.json", config | {"eos_token_id": stops})


def _read(source: Source) -> dict[str, Any]:
    config = read_json(source.file("generation_config.json"))
    if (temperature := version_1.inherited_sampling(source, _DECODING)) is not None:
        return _as_evaluated(config, source.folder, temperature)
    return config


def _as_evaluated(config: dict[str, Any], folder: Path, temperature: float) -> dict[str, Any]:
    """A temperature of 0 makes a chat model greedy. A model of plain text is evaluated by its likelihood, so at 1."""
    config = {name: value for name, value in config.items() if name not in _DECODING}
    if not temperature and (folder / "chat_template.jinja").is_file():
        return config | {"do_sample": False}  # transformers warns of a temperature beside this
    # Without top_k, transformers would use 50.
    return config | {"do_sample": True, "temperature": float(temperature or 1), "top_k": 0}
