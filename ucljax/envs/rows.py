"""Text files with a row per transition: state, action, next state, probability and reward."""

import csv
import io
import re
import unicodedata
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
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # UTF-16 needs its byte-order mark
_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 100  # lines
_GROUPED = {  # thousands, by the decimal mark
    decimal: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}\s'’]\d{{3}})+([{decimal}]\d*)?")
    for decimal, other in (".,", ",.")
}


def _role(header: str) -> str | None:
    word = re.sub(r"[\W_]", "", re.sub("['’′]", "prime", header.lower()))
    return next((role for role, names in _HEADERS.items() if re.fullmatch(names, word)), None)


def _header(text: str) -> tuple[int, str, list[str]]:
    """The index of the line that names the columns (−1 if none does), the separator, the names."""
    lines = text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    splits = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for index, line in enumerate(line.lstrip("# ").rstrip()[:10_000] for line in lines)
        for separator in _SEPARATORS
    ]
    best = max(splits, key=lambda split: len({*map(_role, split[2])} - {None}), default=(0, "", []))
    roles = [_role(cell) for cell in best[2]]
    faulty = [role for role in _HEADERS if roles.count(role) != 1]
    if not faulty:
        return best
    for _, separator, cells in splits[: len(_SEPARATORS)]:
        if len(cells) == len(_HEADERS) and 0 <= _number(cells[3].replace(",", "."), ".") <= 1:
            inputs.note(f"there is no header, so the columns are read as {', '.join(_HEADERS)}")
            return -1, separator, list(_HEADERS)
    fault = "several columns" if faulty[0] in roles else "no column"
    raise ValueError(
        f"line {best[0] + 1} names {fault} for the {faulty[0]}. A table needs a header such as "
        "state,action,next_state,probability,reward"
    )


def _cells(text: str) -> pd.DataFrame:
    """The five columns, indexed by line, without blank rows, comments and repeated headers."""
    index, separator, header = _header(text)
    *_, heading, body = f"\n{text}\n".split("\n", index + 2)
    body = re.sub(rf'(?m)^(?:"?#.*|{re.escape(heading)})$', "", body)
    # Where a number may hold a comma, 1.000 may be a thousand, so pandas must leave it as text.
    commas = ('"' if separator == "," else ",") in body
    as_text = {i: str for i, cell in enumerate(header) if commas and _role(cell) in _NUMBERS}
    with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
        cells = pd.read_csv(
            io.BytesIO(("\n" * (index + 1) + body).encode()),
            sep=r"\s+" if separator == " " else separator,
            names=range(len(header) + 1),
            index_col=False,
            dtype=as_text,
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


def _number(text: str, decimal: str) -> float:
    """A decimal, fraction or percentage; NaN if it is none under this decimal mark."""
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^-\d{decimal}]", "", text)
    if "," in text if decimal == "." else "." in text:
        return np.nan
    try:
        if "/" in (text := text.replace(",", ".")):
            return float(Fraction(text))
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError, ArithmeticError:
        return np.nan


def _numbers(cells: pd.DataFrame) -> pd.DataFrame:
    """Probabilities and rewards, under the one decimal mark that fits all of them."""
    texts = {role: _tidy(cells[role]) for role in _NUMBERS if cells[role].dtype.kind not in "if"}

    def reading(decimal: str) -> pd.DataFrame:
        parsed = {role: text.apply(_number, args=(decimal,)) for role, text in texts.items()}
        return cells[_NUMBERS].assign(**parsed)

    def refuse_first(faulty: pd.DataFrame, fault: str) -> None:
        for row, column in np.argwhere(faulty.to_numpy())[:1]:
            line, role = faulty.index[row], faulty.columns[column]
            raise ValueError(f"line {line}: the {role} {str(cells[role][line])!r:.40} {fault}")

    commas = any(text.str.contains(",").any() for text in texts.values())
    best, *others = sorted(map(reading, ".,"[: 1 + commas]), key=lambda r: r.isna().sum().sum())
    refuse_first(best.isna(), "is no number, or its decimal mark differs from that of the others")
    if others and others[0].notna().all(axis=None):
        refuse_first(best != others[0], "may have a decimal or a thousands mark; omit it")
    return cells.assign(**best)


def _numbered(ids: pd.Series) -> tuple[np.ndarray, list]:
    """Each id's index, and the ids: numbers in ascending order, and names as they first appear."""
    if ids.dtype.kind not in "if":
        ids = _tidy(ids).str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)
        numbers = pd.to_numeric(ids, errors="coerce")
        ids = ids if numbers.isna().any() else numbers
    codes, found = pd.factorize(ids, sort=ids.dtype.kind in "if")
    if found.dtype.kind not in "if" and (alike := found.str.lower().duplicated(keep=False)).any():
        inputs.note(f"names that differ only in case are kept apart: {', '.join(found[alike][:6])}")
    return codes, [int(i) if isinstance(i, float) and i.is_integer() else i for i in found.tolist()]


def read_rows(path: Path) -> Table:
    """The table in a CSV or TSV file. Runs start in its least state, or its first named one."""
    fitting = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=1)
    if not fitting:
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252")
    # Rows are no prose, by which the library would rank the encodings.
    decoded = min(fitting, key=lambda match: _ENCODINGS.index(match.encoding))
    text = unicodedata.normalize("NFC", re.sub("\r\n?", "\n", str(decoded)))
    try:
        cells = _numbers(_cells(text))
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
