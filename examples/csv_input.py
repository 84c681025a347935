"""Read a CSV file into a DataFrame of strings, locating its delimiter and its header row."""

import io

import pandas as pd

from tinygrad_rnn.tasks.text import read_text

DELIMITERS = "\t;,"  # the comma is last because it is also a decimal separator
MAX_HEADER_ROW = 200


def read_table(args, find_header):
    """The rows of `args.file` below its header, indexed by line number, with named columns.

    `find_header(rows)` returns the header's line number among the first rows, or None.
    `table.attrs["delimiter"]` is the delimiter.
    """
    if args.delimiter and len(args.delimiter) != 1:
        raise ValueError(f"--delimiter must be one character, not {args.delimiter!r}")
    lines = read_text(args.file, args.encoding).split("\n")[args.skip :]
    sample = [line for line in lines[:MAX_HEADER_ROW] if line.strip()]
    if len(sample) < 2:
        raise ValueError(f"{args.file} needs a header and rows below it")
    frequent = [d for d in DELIMITERS if 2 * sum(d in line for line in sample) > len(sample)]
    # A delimiter that never occurs reads the file as one column.
    absent = [d for d in DELIMITERS if not any(d in line for line in sample)]
    if any(d in sample[0] for d in frequent):
        absent = []
    failures = []
    for delimiter in args.delimiter or frequent + absent[:1] or ",":
        try:
            rows = parse_rows(lines, delimiter, args)
            header_line = None if args.skip else find_header(rows.iloc[:MAX_HEADER_ROW])
        except ValueError as error:
            failures.append(error)
            continue
        if header_line is not None:
            return apply_header(rows, header_line, args)
        failures.append(rows)
    if isinstance(rows := failures[0], ValueError):
        raise rows
    return apply_header(rows, rows.any(axis=1).idxmax(), args)


def parse_rows(lines, delimiter, args):
    """All rows as stripped strings, indexed by line number. Short rows are padded."""
    text = "\n".join(lines).rstrip()
    options = {"sep": delimiter, "header": None, "dtype": object, "na_filter": False}
    options |= {"skipinitialspace": True, "skip_blank_lines": False, "index_col": False}
    width = 1 + max(line.count(delimiter) for line in lines)
    try:
        # An empty first row of the maximum width makes the parser pad the shorter ones.
        rows = pd.read_csv(io.StringIO(f'""{delimiter * width}\n{text}'), **options)
    except pd.errors.ParserError as error:
        raise ValueError(f"cannot parse {args.file}: {str(error).strip()}") from error
    line_counts = 1 + rows.map(lambda field: field.count("\n")).sum(axis=1)
    rows.index = args.skip + line_counts.cumsum() - line_counts
    rows = rows.iloc[1:].map(str.strip).astype(object)
    rows.attrs["delimiter"] = delimiter
    return rows


def apply_header(rows, header_line, args):
    rows = rows.loc[header_line:]
    rows = rows.loc[:, rows.any()]  # spreadsheets export empty, unnamed columns
    table = rows.iloc[1:].set_axis(list(rows.iloc[0]), axis=1)
    if not table.any(axis=None):
        raise ValueError(f"{args.file} needs a header and rows below it")
    for index, name in enumerate(table.columns[1:], 1):
        if not name:
            raise ValueError(
                f"{args.file}, line {table.iloc[:, index].astype(bool).idxmax()} has a field with "
                f"no name in the header (line {header_line}); pass --skip or --delimiter"
            )
    # In a single column, an empty line is a missing value.
    return table[table.any(axis=1)] if table.shape[1] > 1 else table


def find_column(table, name, option, path):
    """The index of the column called `name`, ignoring case."""
    matches = [i for i, column in enumerate(table.columns) if column.casefold() == name.casefold()]
    if len(matches) != 1:
        raise ValueError(
            f"{path} has {len(matches)} columns named {name!r}: pass {option} one of "
            f"{list(table.columns)!r:.200}, or --skip to select another header line"
        )
    return matches[0]
