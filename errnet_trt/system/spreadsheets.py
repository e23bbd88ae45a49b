"""CSV output that spreadsheets do not reinterpret as formulas or numbers."""

import csv
import io
from collections.abc import Iterable, Sequence


def escape_path(path: str) -> str:
    """Prefix `./` if needed: `./=1+1.jpg` is the same file, but to a spreadsheet is neither a formula nor a number."""
    return path if path[:1].isalpha() or path.startswith(("/", "\\", "./", "../")) else f"./{path}"


def format_header(columns: Sequence[str], names: Iterable[str]) -> str:
    """Return the header line, with a byte order mark if `names` are not ASCII: Excel needs one to assume UTF-8."""
    return ("" if all(map(str.isascii, names)) else "\ufeff") + ",".join(columns) + "\n"


def format_rows(rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as CSV. Strings are quoted, so that a spreadsheet that splits at semicolons does not split them."""
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(rows)
    return text.getvalue()
