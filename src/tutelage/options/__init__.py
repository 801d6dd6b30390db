"""Each command's options, once. The command line and the Python functions both derive from these classes."""

# ruff: noqa: F401
from tutelage.options.base import (
    DEFAULT_MODEL,
    DataOptions,
    Device,
    DocumentOptions,
    FolderOptions,
    Precision,
    ReadOptions,
    RolloutOptions,
    Thinking,
    ToolOptions,
    WorkspaceOptions,
    flag,
    is_on,
)
from tutelage.options.running import (
    AnswerOptions,
    AuditOptions,
    CalibrationOptions,
    CompareOptions,
    EvalOptions,
    ExportFeedbackOptions,
    ExportOptions,
    GenerateOptions,
    InspectOptions,
    LoadOptions,
    PushOptions,
    QuantizeOptions,
    ServeOptions,
)
from tutelage.options.training import (
    DistillOptions,
    FitOptions,
    GrpoOptions,
    ImproveOptions,
    PpoOptions,
    PreferenceOptions,
    PretrainOptions,
    RlOptions,
    SftOptions,
    TrainOptions,
)
