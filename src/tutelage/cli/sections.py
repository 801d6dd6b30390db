"""Cuts a long list of flags into sections, with the command's own and the commonest first."""

from cyclopts.help import DefaultFormatter, HelpEntry, HelpPanel
from rich.console import Console, ConsoleOptions

LONG = 20
_SECTIONS = {
    "Data": "columns sheet encoding max-length max-rows system thinking eval-data eval-rows",
    "Training": "epochs steps batch-size lr seed patience lora-rank full dropout",
    "Saving": "overwrite resume save-every keep tensorboard",
    "Hardware": "quant precision device saver micro-batch memory compile dp zero tp pp",
}
_TITLES = {f"--{name}": title for title, names in _SECTIONS.items() for name in names.split()}


class Sections(DefaultFormatter):
    def __call__(self, console: Console, options: ConsoleOptions, panel: HelpPanel) -> None:
        def title_of(entry: HelpEntry) -> object:
            return _TITLES.get(next(iter(entry.names), ""), panel.title) if len(panel.entries) > LONG else panel.title

        for title in panel.title, *_SECTIONS:
            if entries := [entry for entry in panel.entries if title_of(entry) == title]:
                super().__call__(console, options, panel.copy(title=title, entries=entries))
