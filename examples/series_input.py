"""Read an evenly spaced time series from a CSV file: its columns, number format and dates."""

import warnings

import numpy as np
import pandas as pd
from csv_input import find_column, read_table

TIME_NAMES = {"t", "time", "timestamp", "step", "date", "day", "week", "month", "year", "period"}
SPACING_TOLERANCE = 0.25  # relative; calendar months differ in length


def read_series(args):
    """The values in time order, and the name of their column."""
    table = read_table(args, find_header)
    time_index, value_index = select_columns(table, args)
    fields = table.iloc[:, value_index]
    if args.column is None and is_number(pd.Series([fields.name])).all():
        raise ValueError(f"{args.file} has the number {fields.name} for a header: add column names")
    values = parse_values(fields, table, args)
    if time_index is not None and not args.in_order:
        values = values[sort_by_time(table.iloc[:, time_index], args.file)]
    return values.to_numpy(), fields.name


def parse_numbers(fields, decimal):
    """Fields as floats, with NaN for any that is not a finite number. Digits may be grouped."""
    grouping = "[ '’,]" if decimal == "." else "[ '’.]"
    integer = rf"(?:[1-9]\d{{0,2}}(?:{grouping}\d{{3}})+|\d*)"
    fields = fields.str.normalize("NFKC").str.replace("−", "-")
    is_valid = fields.str.fullmatch(rf"[+-]?{integer}(?:[{decimal}]\d*)?(?:[eE][+-]?\d+)?")
    digits = fields.str.replace(grouping, "", regex=True).str.replace(decimal, ".")
    numbers = pd.to_numeric(digits.where(is_valid), errors="coerce").astype(float)
    return numbers.where(np.isfinite(numbers))


def parse_dates(fields, date_format="mixed", dayfirst=False):
    """Fields as days since 1970, with NaN for any that is not a date."""
    fields = fields.where(fields.str.contains(r"\d"))  # pandas would accept "now" and "May"
    with warnings.catch_warnings(action="ignore"):  # about fields that are not dates
        dates = pd.to_datetime(fields, "coerce", dayfirst, format=date_format, utc=True)
    return (dates - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(days=1).as_unit("s")


def is_number(fields):
    return parse_numbers(fields, ".").notna() | parse_numbers(fields, ",").notna()


def is_date(fields):
    return parse_dates(fields.mask(is_number(fields), "")).notna()


def find_header(rows):
    """The last row of names above the first data row, or None."""
    rows = rows.loc[rows.any(axis=1), rows.any()]
    is_value = rows.apply(lambda fields: is_number(fields) | is_date(fields))
    data_columns = is_value.columns[is_value.mean() >= 0.5]
    is_data = is_value[data_columns].all(axis=1)
    is_header = ~is_value.any(axis=1) & rows[data_columns.difference([0])].all(axis=1)
    candidates = rows.index[is_header & (rows.index < is_data.idxmax())] if len(rows) else []
    return candidates[-1] if len(candidates) else None


def select_columns(table, args):
    """The indices of the time column (None if there is only one column) and the value column."""
    time_index = find_column(table, args.time, "--time", args.file) if args.time else None
    value_index = find_column(table, args.column, "--column", args.file) if args.column else None
    if table.shape[1] == 1:
        return None, 0
    sample = {i: table.iloc[:100, i] for i in range(table.shape[1]) if i != value_index}
    numeric = [i for i, fields in sample.items() if is_number(fields).mean() >= 0.5]
    if time_index is None:
        dated = [i for i, fields in sample.items() if is_date(fields).mean() >= 0.5]
        named = [i for i in numeric if table.columns[i].casefold() in TIME_NAMES]
        regular = [i for i in numeric if is_regular(parse_numbers(sample[i], "."))]
        # The only numeric column holds the values, so it is the last choice for the time.
        others = [i for i in sample if value_index is not None or [i] != numeric]
        time_index = (dated + named + [i for i in regular if i in others] + others)[0]
    if value_index is None:
        # An unnamed first column is a row index.
        candidates = [i for i in numeric if i != time_index and table.columns[i]]
        if table.shape[1] == 2:
            candidates = [1 - time_index]
        if len(candidates) != 1:
            raise ValueError(
                f"{args.file} has {len(candidates)} numeric columns besides the time: "
                f"pass --column one of {list(table.columns)!r:.200}"
            )
        value_index = candidates[0]
    return time_index, value_index


def parse_values(fields, table, args):
    """The numbers of a column, under the one decimal separator that fits all of its fields."""
    # In a single column, "1,5" could also be two fields.
    separators = args.decimal or (".," if table.shape[1] > 1 else ".")
    readings = [parse_numbers(fields, separator) for separator in separators]
    values = min(readings, key=lambda numbers: numbers.isna().sum())
    if values.isna().any():
        line = values.isna().idxmax()
        raise ValueError(
            f"{args.file}, line {line}: {fields.name} is {fields[line]!r:.40}, but every row "
            "needs a finite number; for 1,5 pass --decimal ,"
        )
    # 1.234 is a decimal fraction, except in the semicolon files of decimal-comma locales.
    if table.attrs["delimiter"] == ";" or fields.str.contains(",").any():
        for other in readings:
            if other.notna().all() and not other.equals(values):
                line = (other != values).idxmax()
                raise ValueError(
                    f"{args.file}, line {line}: {fields[line]!r} could be {values[line]:g} or "
                    f"{other[line]:g}; pass --decimal . or --decimal ,"
                )
    return values


def parse_times(fields):
    """Every plausible reading of a time column, each with NaN for the fields it cannot parse."""
    if is_number(fields).mean() >= 0.5:
        readings = [parse_numbers(fields, separator) for separator in ".,"]
        for digit_count, date_format in (8, "%Y%m%d"), (6, "%Y%m"):
            if (fields.str.len() == digit_count).all():
                readings.append(skip_weekends(parse_dates(fields, date_format)))
        return readings
    for date_format in "ISO8601", "%b-%y":
        if (days := parse_dates(fields, date_format)).notna().all():
            return [skip_weekends(days)]
    return [skip_weekends(parse_dates(fields, dayfirst=dayfirst)) for dayfirst in (False, True)]


def skip_weekends(days):
    """Count business days if `days` are daily dates without a Saturday or Sunday."""
    weeks, weekday = divmod(days + 3, 7)  # day 0 is a Thursday
    is_daily = days.sort_values().diff().median() == 1
    return 5 * weeks + weekday if is_daily and (weekday < 5).all() else days


def find_irregular_steps(times):
    """For each row in time order, whether its distance from the previous row is atypical."""
    steps = times.sort_values(kind="stable").diff().iloc[1:]
    typical = steps.quantile(0.5, "lower")
    return (steps == 0) | ~((steps - typical).abs() <= SPACING_TOLERANCE * typical)


def is_regular(times):
    return not find_irregular_steps(times).any()


def sort_by_time(fields, path):
    """The line numbers in time order. A missing or repeated time step is an error."""
    advice = "pass --time to select another column, or --in-order to use the rows as they are"
    readings = parse_times(fields)
    complete = [times for times in readings if times.notna().all()]
    if not complete:
        line = min((times.isna() for times in readings), key=sum).idxmax()
        raise ValueError(
            f"{path}, line {line}: the time {fields[line]!r:.40} is not a number or date; {advice}"
        )
    # Of day-first and month-first readings, prefer those in which the file is already sorted.
    monotonic = [t for t in complete if t.is_monotonic_increasing or t.is_monotonic_decreasing]
    plausible = monotonic or complete
    orders = [times.sort_values().index for times in plausible if is_regular(times)]
    if not orders:
        is_irregular = min(map(find_irregular_steps, plausible), key=sum)
        line = is_irregular.idxmax()
        raise ValueError(
            f"{path}, line {line}: the time {fields[line]!r:.40} is repeated or follows a gap, "
            f"but the rows must be evenly spaced; {advice}"
        )
    if not all(order.equals(orders[0]) for order in orders):
        raise ValueError(
            f"{path}: the order of the rows depends on whether {fields.iloc[0]!r:.40} has the day "
            "or the month first; write the dates as YYYY-MM-DD, or pass --in-order"
        )
    return orders[0]
