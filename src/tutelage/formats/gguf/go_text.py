"""Pieces of Go templates: strings, and JSON printed as a chat template prints it."""

import re

# Go's JSON is compact, and escapes <, > and &. A small model needs the text that it was trained on, so this walks
# `$rest` a byte at a time. `$next` is what each step consumes.
_PRINT = r"""{{- $inString := false }}{{ range len $rest }}{{ if $rest }}
{{- $next := slice $rest 0 1 }}{{ $two := printf "%.2s" $rest }}{{ $six := printf "%.6s" $rest }}
{{- if eq $six "\\u003c" }}{{ $next = $six }}{{ "<" }}
{{- else if eq $six "\\u003e" }}{{ $next = $six }}{{ ">" }}
{{- else if eq $six "\\u0026" }}{{ $next = $six }}{{ "&" }}
{{- else if and (eq $two "\\\x22") (eq $quote "'") }}{{ $next = $two }}{{ "\x22" }}
{{- else if eq $next "\\" }}{{ $next = $two }}{{ $next }}
{{- else if eq $next "\x22" }}{{ $inString = not $inString }}{{ $quote }}
{{- else if $inString }}{{ $next }}
{{- else if eq $two "{}" "[]" }}{{ $next = $two }}{{ $next }}
{{- else if eq $next "{" "[" }}{{ $break = print $break $indent }}{{ $next }}{{ $break }}
{{- else if eq $next "}" "]" }}{{ $break = slice $break 0 (len (slice $break (len $indent))) }}{{ $break }}{{ $next }}
{{- else if eq $next "," }}{{ $next }}{{ or $break " " }}
{{- else if eq $next ":" }}{{ ": " }}
{{- else }}{{ $next }}{{ end }}{{ $rest = slice $rest (len $next) }}{{ end }}{{ end }}"""

# A tool's function as compact JSON. Ollama's own would put `required` before `properties`.
_FUNCTION = r"""{{- $json := printf `{"name":%s,"description":%s` (json .Name) (json .Description) }}
{{- with .Parameters }}{{ $json = print $json `,"parameters":{"type":"object","properties":` }}
{{- if .Properties }}{{ $json = print $json (json .Properties) }}{{ else }}{{ $json = print $json "{}" }}{{ end }}
{{- with .Required }}{{ $json = print $json `,"required":` (json .) }}{{ end }}
{{- with .Defs }}{{ $json = print $json `,"$defs":` (json .) }}{{ end }}{{ end }}"""


def printed(compact: str, quote: str = '"', line_break: str = "", indent: str = "") -> str:
    """Prints the JSON that the Go expression `compact` gives. With no `line_break`, it is spaced as Python's is."""
    style = f"{{{{ $quote := {_string(quote)} }}}}{{{{ $break := {_string(line_break)} }}}}"
    return joined(f"{{{{ $rest := {compact} }}}}{style}{{{{ $indent := {_string(indent)} }}}}", _PRINT)


def function_like(sample: str) -> str:
    """Prints a tool's function with the quotes and the indentation of this rendered one."""
    breaks, quote = re.findall(r"\n *", sample) or [""], sample.lstrip("{ \n")[0]
    return joined(_FUNCTION, printed('print $json "}}"', quote, breaks[-1], breaks[0].removeprefix(breaks[-1])))


def joined(*lines: str) -> str:
    """Each line starts with an action, and `{{-` makes that swallow the newline before it."""
    return "\n".join(re.sub(r"\A\{\{ ", "{{- ", line) for line in lines)


def quoted(text: str) -> str:
    """Prints a text as it is."""
    return "{{ " + _string(text) + " }}" if text else ""


def _string(text: str) -> str:
    """A Go string, in which neither braces nor quotes can end the template. A Modelfile drops what is not printable."""
    escapes = {'"': r"\x22", "\\": r"\\", "\n": r"\n"}
    spelled = (escapes.get(each) or (each if each.isprintable() else rf"\U{ord(each):08x}") for each in text)
    return '"' + "".join(spelled) + '"'
