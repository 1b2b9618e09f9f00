"""How much of a list is looked at, held and accepted."""

from stager.errors import UsageError

BATCH_ROWS = 1000
SAMPLE_ROWS = 200  # the rows that decide the delimiter, the header and the path column
MAX_ROWS = 100_000_000
MAX_LINE = 16 << 20  # characters; a labelling export can hold whole masks in one line
MAX_NAME = 8192  # characters: room for the longest name as a URL, with a SAS
MAX_COLUMNS = 16_384  # as in Excel
TEXT_CHARACTERS = 32 << 10  # decoded at a time
BLOCK_CHARACTERS = 1 << 20  # of rows that are held together


def check_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise UsageError(f"it has more than {MAX_ROWS:,} rows. Split it into several lists.")


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise UsageError(f"it has more than {MAX_COLUMNS:,} columns. Put one name in each row.")
