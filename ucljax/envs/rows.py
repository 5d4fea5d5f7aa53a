"""Text files with a row per transition: state, action, next state, probability and reward."""

import csv
import io
import itertools
import re
import warnings
from fractions import Fraction
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd

from ucljax.envs import inputs
from ucljax.envs.inputs import Names
from ucljax.envs.tables import Table, by_state, checked_table, matrix_of, mean_by_row

# Headers are compared in lower case, with letters and digits alone, and with ' as "prime".
_HEADERS = {
    "state": r"(id)?(s0?|st|state|(from|current|start|source)(state)?|statefrom|src|origin)(id)?",
    "action": r"(id)?(a|at|act|action)(id)?",
    "next state": r"(id)?((s|state)(next|prime|to|t?1|2)|sp|ns|(next|new|to|end|target)(s|state)?"
    r"|dst|dest|destination|successor)(id)?",
    "probability": r"(trans|transition)?(p|pr|prob|proba|probs|probability|probabilities)",
    "reward": r"(immediate|expected)?(r|rew|reward|rewards|payoff)",
}
_NUMBERS = ["probability", "reward"]
_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 100  # lines
_GROUPED = r"[-+]?[1-9]\d{0,2},\d{3}"  # a thousand and more, or one and a fraction


def _role(header: str) -> str | None:
    word = re.sub(r"[\W_]", "", re.sub("['’′]", "prime", header.lower()))
    return next((role for role, names in _HEADERS.items() if re.fullmatch(names, word)), None)


def _header(text: str) -> tuple[int, str, list[str]]:
    """The index of the line that names the columns, its separator, and its cells."""
    lines = itertools.islice(io.StringIO(text), _HEADER_WITHIN)
    splits = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for index, line in enumerate(line.lstrip("# ")[:10_000] for line in lines)
        for separator in _SEPARATORS
    ]
    best = max(splits, key=lambda split: len({*map(_role, split[2])} - {None}), default=(0, "", []))
    roles = [_role(cell) for cell in best[2]]
    for role in _HEADERS:
        if roles.count(role) != 1:
            fault = "no column" if role not in roles else "several columns"
            raise ValueError(
                f"line {best[0] + 1} names {fault} for the {role}. A table needs a header such as "
                "state,action,next_state,probability,reward"
            )
    return best


def _cells(text: str) -> pd.DataFrame:
    """The five columns, indexed by line, without blank rows, comments and repeated headers."""
    index, separator, header = _header(text)
    *_, heading, body = (text + "\n").split("\n", index + 1)
    body = re.sub(rf'(?m)^(?:"?#.*|{re.escape(heading)})$', "", body)
    with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
        cells = pd.read_csv(
            io.StringIO("\n" * (index + 1) + body),
            sep=r"\s+" if separator == " " else separator,
            names=range(len(header) + 1),
            index_col=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    cells = cells.set_axis(cells.index + 1).dropna(how="all")
    for line in cells[len(header)].dropna().index[:1]:
        raise ValueError(f"line {line} has more cells than the header")
    if unused := [cell.strip() for cell in header if cell.strip() and not _role(cell)]:
        inputs.note(f"these columns are ignored: {', '.join(unused)}")
    cells = cells.set_axis([*map(_role, header), None], axis=1)[list(_HEADERS)].dropna(how="all")
    for row, column in np.argwhere(cells.isna().to_numpy())[:1]:
        raise ValueError(f"line {cells.index[row]} has no {cells.columns[column]}")
    if cells.empty:
        raise ValueError("it has no rows below the header")
    return cells


def _tidy(column: pd.Series) -> pd.Series:
    return column.astype(str).str.strip().str.replace("−", "-")


def _number(text: str) -> float:
    try:
        if "/" in text:
            return float(Fraction(text))
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except (ValueError, ArithmeticError):
        return np.nan


def _numbers(cells: pd.DataFrame) -> pd.DataFrame:
    """Probabilities and rewards, which may have decimal commas, or be fractions or percentages."""
    texts = {role: _tidy(cells[role]) for role in _NUMBERS if cells[role].dtype.kind not in "if"}
    commas = [text[text.str.contains(",")] for text in texts.values()]
    if not any((~text.str.fullmatch(_GROUPED)).any() for text in commas):
        for line, cell in itertools.chain.from_iterable(text.items() for text in commas):
            raise ValueError(
                f"line {line}: {cell} may have a decimal or a thousands comma; omit it"
            )
    elif points := [role for role in _NUMBERS if role not in texts and (cells[role] % 1).any()]:
        raise ValueError(f"the {points[0]} column has decimal points, and the other has commas")
    for role, text in texts.items():
        if any(map(len, commas)):  # so a point would group thousands
            text = text.mask(text.str.contains(".", regex=False), "?").str.replace(",", ".")
        numbers = text.map(_number)
        for line in numbers.index[numbers.isna()][:1]:
            raise ValueError(
                f"line {line}: the {role} {cells[role][line]!r:.40} is not a plain number, "
                "or its decimal mark differs from that of other lines"
            )
        cells = cells.assign(**{role: numbers})
    return cells


def _numbered(ids: pd.Series) -> tuple[np.ndarray, list]:
    """Each id's index, and the ids: numbers in ascending order, and names as they first appear."""
    if ids.dtype.kind not in "if":
        ids = _tidy(ids).str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)
        numbers = pd.to_numeric(ids, errors="coerce")
        ids = ids if numbers.isna().any() else numbers
    codes, found = pd.factorize(ids, sort=ids.dtype.kind in "if")
    return codes, [int(i) if isinstance(i, float) and i.is_integer() else i for i in found.tolist()]


def read_rows(path: Path) -> Table:
    """The table in a CSV or TSV file. Runs start in its least state, or its first named one."""
    decoded = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if decoded is None:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252")
    try:
        cells = _numbers(_cells(io.StringIO(str(decoded), newline=None).read()))
    except (pd.errors.ParserWarning, csv.Error) as error:
        raise ValueError(str(error)) from None
    codes, states = _numbered(pd.concat([cells["state"], cells["next state"]]))
    (origins, targets), (actions, played) = np.split(codes, 2), _numbered(cells["action"])
    chances, pay = cells[_NUMBERS].to_numpy(float).T
    shape, pairs = (len(states), len(played)), actions * len(states) + origins

    # A row that is there twice is a copy if its pair then sums to 1, and else a second way there.
    rows = pd.DataFrame({"pair": pairs, "target": targets, "chance": chances, "pay": pay})
    copies = rows.duplicated().to_numpy()
    once = rows["chance"].mask(copies, 0).groupby(pairs)
    enough = np.abs(once.transform("sum") - 1) <= inputs.rounding_slack(once.transform("size"))
    chances = np.where(copies & enough, 0, chances)

    for line, chance in cells["probability"][chances < inputs.NEGATIVE].head(1).items():
        raise ValueError(f"line {line}: the probability {chance:g} is negative")
    kernel = matrix_of(origins, actions, targets, chances, shape)
    rewards = by_state(mean_by_row(pairs, chances, pay, kernel.shape[0]), len(states))
    return checked_table(kernel, rewards, names=Names(states, played))
