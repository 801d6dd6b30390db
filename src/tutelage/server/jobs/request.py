"""The body of POST /v1/fine_tuning/jobs, and the command's options that it stands for."""

from dataclasses import fields
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from tutelage.methods.stages import DPO, SFT, Stage
from tutelage.options import Thinking
from tutelage.server.body import Body, Metadata
from tutelage.server.errors import ApiError, as_bad_request
from tutelage.server.exchange import Json

STAGES = {"supervised": SFT, "dpo": DPO}

_Count = Annotated[int, Field(ge=1, le=10**6)]
_Positive = Annotated[float, Field(gt=0)]
_Text = Annotated[str, Field(max_length=10_000, pattern=r"^[^\x00]*$")]  # as a command line can hold


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Hyperparameters(_Part):
    n_epochs: _Count | Literal["auto"] | None = None
    batch_size: _Count | Literal["auto"] | None = None
    learning_rate_multiplier: _Positive | Literal["auto"] | None = None
    beta: _Positive | Literal["auto"] | None = None


class MethodSettings(_Part):
    hyperparameters: Hyperparameters | None = None


class Method(_Part):
    type: Literal["supervised", "dpo"] = "supervised"
    supervised: MethodSettings | None = None
    dpo: MethodSettings | None = None


class CommandOptions(_Part):
    """The command's own options that a request may set. None of them may ever name a path, an address or code."""

    columns: _Text | None = None
    sheet: _Text | None = None
    system: _Text | None = None
    decline: _Text | None = None
    thinking: Thinking | None = None
    replay: float | None = None
    steps: _Count | None = None
    max_length: _Count | None = None
    lora_rank: _Count | None = None
    eval_rows: int | None = None
    save_every: _Count | None = None


class PreviewRequest(Body):
    training_file: str
    options: CommandOptions = CommandOptions()


class JobRequest(Body):
    unsupported = {"integrations": [[]]}

    model: str
    training_file: str
    validation_file: str | None = None
    method: Method = Method()
    hyperparameters: Hyperparameters = Hyperparameters()  # the older place for those of `method`
    seed: int = Field(0, ge=0, lt=2**31)
    suffix: str = Field("", pattern=r"^[A-Za-z0-9_.-]{0,64}$")
    metadata: Metadata = {}
    options: CommandOptions = CommandOptions()

    @property
    def stage(self) -> Stage:
        return STAGES[self.method.type]

    def chosen(self) -> Json:
        """The method's hyperparameters, with "auto" for those that are left out."""
        kind = self.method.type
        for other in STAGES.keys() - {kind}:
            if getattr(self.method, other):
                raise ApiError(400, f"method.type is {kind}, so method.{other} has no effect.", "method")
        settings = getattr(self.method, kind) or MethodSettings()
        names = ["n_epochs", "batch_size", "learning_rate_multiplier", *["beta"] * hasattr(self.stage.options, "beta")]
        chosen: Json = dict.fromkeys(names, "auto")
        for given in filter(None, [self.hyperparameters, settings.hyperparameters]):
            chosen |= given.model_dump(exclude_none=True)
        return chosen

    def command_options(self) -> Json:
        """They are checked as the command would check them. The learning rate waits for the model's config."""
        chosen = {name: value for name, value in self.chosen().items() if value != "auto"}
        renamed = {"n_epochs": "epochs", "batch_size": "batch_size", "beta": "beta"}
        options = {ours: chosen[theirs] for theirs, ours in renamed.items() if theirs in chosen}
        options |= self.options.model_dump(exclude_none=True) | {"seed": self.seed}
        for name in options.keys() - {field.name for field in fields(self.stage.options)}:
            raise ApiError(400, f"The method {self.method.type} does not take {name}.", "method")
        with as_bad_request("options"):
            self.stage.options(out="", **options)
        return options
