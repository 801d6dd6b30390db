"""The `tutelage` command. Results go to standard output; progress, warnings and errors to standard error."""

import io
import os
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from tutelage.cli.commands import app
from tutelage.console import printable
from tutelage.errors import UserError


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console that cannot show a character gets its escape
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, exit_on_error=False, print_error=False, result_action="return_value")
    except (UserError, CycloptsError) as error:
        print(f"tutelage: {printable(str(error))}", file=sys.stderr, flush=True)  # on every rank
        sys.exit(1 if isinstance(error, UserError) else 2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:  # such as a file that may not be read, or a full disk behind `>`
        sys.exit(f"tutelage: {printable(str(error))}")
