"""What `--tools` names: the user's functions, their JSON schemas, and the running of a model's calls to them."""

import inspect
import json
import re
import time
import typing
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NotRequired

import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from tutelage.console import SILENT, Reporter
from tutelage.data.rows import Row
from tutelage.errors import UserError
from tutelage.options import ToolOptions
from tutelage.rl.user_code import described, in_thread, on_loop, run_file
from tutelage.text.messages import Tool, without

_SPEC = re.compile(r"(.+\.py)(?::(\w+))?")
_REWARD_PARAMETERS = {"completion", "episode"}


class ToolResult(NamedTuple):
    text: str
    failed: bool = False


def failure(reason: str) -> ToolResult:
    return ToolResult(f"Error: {reason}", failed=True)


@dataclass(frozen=True)
class _Function:
    function: Callable[..., Any]
    is_method: bool
    arguments: pydantic.TypeAdapter[dict[str, Any]]
    schema: Tool


class Toolbox:
    """A spec is `file.py`, `file.py:name`, a function or a class. A class has one instance for each episode."""

    def __init__(self, options: ToolOptions, reporter: Reporter = SILENT) -> None:
        self.max_turns, self._timeout, self._reporter = options.max_turns, options.tool_timeout, reporter
        self._class: type | None = None
        self._functions: dict[str, _Function] = {}
        self._has_failed: set[str] = set()
        for found in (each for spec in options.tools for each in _resolved(spec)):
            if not inspect.isclass(found):
                self._add(getattr(found, "__name__", ""), found, is_method=False)
                continue
            if self._class:
                raise UserError("--tools takes one class, which holds an episode's state. Join the two.")
            self._class = found
            for name, method in _methods(found).items():
                self._add(name, method, is_method=True)
        if not self._functions:
            raise UserError("--tools found no tool. Write typed functions, or a class with typed methods.")
        self.schemas = [function.schema for function in self._functions.values()]
        reporter.once(f"Tools: {', '.join(self._functions)}.")

    @classmethod
    def of(cls, options: ToolOptions, reporter: Reporter) -> "Toolbox | None":
        return cls(options, reporter) if options.tools else None

    def _add(self, name: str, function: Callable[..., Any], *, is_method: bool) -> None:
        if not name.isidentifier():
            raise UserError("--tools: a tool needs a name, which a lambda or a partial lacks. Write it with def.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UserError(f"--tools: {name} yields its result. Have it return the whole.")
        if name in self._functions:
            raise UserError(f"--tools: two tools are named {name}.")
        try:
            self._functions[name] = _Function(function, is_method, *_described(name, function, is_method))
        except (pydantic.PydanticUserError, NameError) as error:
            reason = str(error).partition("\n")[0].partition(". ")[0]
            raise UserError(f"--tools: the parameters of {name} need types that JSON can hold ({reason}).") from None

    def offered(self, rows: Iterable[Row]) -> list[Row]:
        """The rows with these tools in place of any of their own, which nothing here could run."""
        return [replace(row, tools=self.schemas) for row in rows]

    def new_state(self, row: Row) -> Future[object] | None:
        """Start to make an instance of the class. It gets the user's record if it has a parameter `row`."""

        def make(cls: type) -> object:
            try:
                return cls(row=deepcopy(row.record)) if "row" in inspect.signature(cls).parameters else cls()
            except Exception as error:
                raise UserError(f"{row.place}: {cls.__name__}() raised {described(error)}.") from error

        return in_thread(partial(make, self._class)) if self._class else None

    def started(self, state: Future[object]) -> object:
        """Wait for an instance. Failing to make one is no fault of the model's, so it stops the run."""
        if not wait([state], self._timeout).done:
            raise UserError(f"The class of --tools took over {self._timeout:g} seconds to start. Raise --tool-timeout.")
        return state.result()

    def run(self, state: object, name: str, arguments: dict[str, Any]) -> ToolResult:
        """One call, whose arguments are only ever parsed as JSON. Whatever goes wrong is told to the model."""
        tool, deadline = self._functions[name], time.monotonic() + self._timeout
        try:
            checked = tool.arguments.validate_json(json.dumps(arguments))
        except pydantic.ValidationError as error:
            return failure("; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()))
        except Exception as error:  # from a validator of the user's
            return self._failed(name, error)

        def has_ended(future: Future[Any]) -> bool:
            return bool(wait([future], max(0, deadline - time.monotonic())).done)

        future = in_thread(partial(tool.function, *[state] * tool.is_method, **checked))
        if has_ended(future) and not future.exception() and inspect.isawaitable(future.result()):
            future = on_loop(future.result())
        if not has_ended(future):
            future.cancel()  # this stops a coroutine; a thread cannot be stopped, and is left to itself
            return self._failed(name, TimeoutError(f"no result after {self._timeout:g} seconds"))
        try:
            return ToolResult(_as_text(future.result()))
        except BaseException as error:  # a tool may even call sys.exit
            return self._failed(name, error)

    def _failed(self, name: str, error: BaseException) -> ToolResult:
        if name not in self._has_failed:
            self._has_failed.add(name)
            self._reporter.say(f"The tool {name} raised {described(error)}. The model is told so, and goes on.")
        return failure(_as_text(f"{type(error).__name__}: {error}"))


def anchored_tools(spec: str, place: Callable[[str], str]) -> str:
    """A spec with `place` applied to its file."""
    return place(found[1]) + spec[len(found[1]) :] if (found := _SPEC.fullmatch(spec)) else spec


def _resolved(spec: Any) -> Sequence[Any]:
    """A file's tools are the public functions that it defines or, if there are none, its class."""
    if callable(spec):
        return [spec]
    if not (found := _SPEC.fullmatch(str(spec))):
        raise UserError(f"--tools {spec} is not file.py or file.py:name.")
    names = run_file(path := Path(found[1]).expanduser(), "--tools")
    if found[2]:
        if not callable(names.get(found[2])):
            raise UserError(f"--tools: {path} has no function or class {found[2]}.")
        return [names[found[2]]]
    own = {name: each for name, each in names.items() if getattr(each, "__module__", None) == path.stem}
    functions = [
        each for name, each in own.items() if inspect.isfunction(inspect.unwrap(each)) and _is_tool(name, each)
    ]
    classes = [each for name, each in own.items() if inspect.isclass(each) and name[0] != "_" and _methods(each)]
    if not functions and len(classes) > 1:
        raise UserError(f"--tools: {path} has several classes. Name one, as in {path}:{classes[-1].__name__}.")
    return functions or classes


def _is_tool(name: str, function: Callable[..., Any]) -> bool:
    """A reward may share the tools' file, and the model must not be able to call it."""
    return (
        name[0] != "_"
        and name != "reward"
        and not _REWARD_PARAMETERS & {*[*inspect.signature(function).parameters][:1]}
    )


def _methods(cls: type) -> dict[str, Callable[..., Any]]:
    """The public methods that the class itself defines. Those of a library's base class are not for a model."""
    bases = (base for base in reversed(cls.__mro__) if base.__module__ == cls.__module__)
    members = {name: each for base in bases for name, each in vars(base).items()}
    return {name: each for name, each in members.items() if inspect.isfunction(each) and _is_tool(name, each)}


class _PlainSchema(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        """A title only repeats its field's name, at a cost in every prompt."""
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        """Unsorted, a type comes before its description, as `transformers` writes it and models have learned it."""
        return value


def _described(
    name: str, function: Callable[..., Any], is_method: bool
) -> tuple[pydantic.TypeAdapter[dict[str, Any]], Tool]:
    """What checks a function's arguments, and the schema that the model is shown."""
    hints = typing.get_type_hints(function, include_extras=True)
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    notes = {parameter.arg_name: parameter.description for parameter in docstring.params}
    fields: dict[str, Any] = {}
    for key, parameter in [*inspect.signature(function).parameters.items()][is_method:]:
        if key not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UserError(
                f"--tools: the parameter {key} of {name} needs a type and a name to be passed by, as in {key}: str. "
                "If that is no tool, start its name with an underscore."
            )
        hint: Any = Annotated[hints[key], pydantic.Field(description=notes[key])] if notes.get(key) else hints[key]
        fields[key] = hint if parameter.default is parameter.empty else NotRequired[hint]
    config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    arguments = pydantic.TypeAdapter(pydantic.with_config(config)(typing.TypedDict(name, fields)))  # type: ignore[operator]
    parameters = {"type": "object"} | arguments.json_schema(schema_generator=_PlainSchema)
    schema: dict[str, Any] = {"name": name, "description": (docstring.description or "").strip()}
    schema |= {"parameters": without(parameters, "title", "additionalProperties")}
    return arguments, {"type": "function", "function": schema}


def _as_text(result: object) -> str:
    """A string as it is, and anything else as JSON. Half of a surrogate pair would stop the tokenizer."""
    if not isinstance(result, str):
        plain = pydantic.TypeAdapter(Any).dump_python(result, mode="json", fallback=str)
        result = json.dumps(plain, ensure_ascii=False)
    return result.encode(errors="backslashreplace").decode()
