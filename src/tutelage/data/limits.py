"""How large a file may be. A small file can unpack to any size, so each limit is checked before memory is spent."""

from tutelage.errors import UserError

MAX_BYTES = 10**9  # of a file that is read whole, once unpacked; its rows take several times as much memory
MAX_WORKBOOK_BYTES = MAX_BYTES // 4  # of a workbook's XML, which is slow to parse
MAX_LINE = 10**8  # characters in a line of a JSONL file that is streamed
MAX_CELLS = 10**7  # of a sheet: its filled rows times its filled columns


def check_size(name: str, size: int, limit: int | None = None) -> None:
    if size > (limit := limit or MAX_BYTES):
        raise UserError(
            f"{name} holds more than {limit / 1e6:,.0f} MB once unpacked, which is the limit. Use a part of it. "
            "Only `tutelage pretrain` takes more, from .txt or .jsonl files."
        )


def too_many_cells() -> UserError:
    return UserError(f"a sheet may have {MAX_CELLS:,} cells in its filled rows and columns. Use a part of it.")
