"""From a channel's raw values to physical ones and labels.

asammdf does the arithmetic kinds. It truncates the bounds of ranges, and leaves a value unscaled if it cannot
evaluate a formula, so tables of ranges or texts and formulas are applied here.
"""

import ast
import math
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from buslake.can.logs.mdf.samples import Raw, UnreadableError

_MAX_LISTED_RANGE = 256
_LINEAR, _FORMULA, _RANGE_TO_VALUE, _VALUE_TO_TEXT, _RANGE_TO_TEXT = 1, 3, 6, 7, 8
_TEXT_TO_VALUE, _TEXT_TO_TEXT, _BIT_FIELD = 9, 10, 11
_ARITHMETIC = (_LINEAR, 2, 4, 5)
_VERSION_3_KINDS = {0: _LINEAR, 10: _FORMULA, 11: _VALUE_TO_TEXT, 12: _RANGE_TO_TEXT}
_VERSION_3_KINDS |= dict.fromkeys((1, 2, 6, 7, 8, 9), 2) | dict.fromkeys((132, 133, 65535), 0)
_INCA_FORMULA = re.compile(r'"([^"]*\{X\}[^"]*)"|(.*\{X\}.*)', re.DOTALL)
_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Mod: np.fmod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.BitAnd: lambda a, b: np.float64(np.int64(a) & np.int64(b)),
    ast.BitOr: lambda a, b: np.float64(np.int64(a) | np.int64(b)),
    ast.RShift: lambda a, b: np.floor(a / np.exp2(b)),
    ast.LShift: lambda a, b: a * np.exp2(b),
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_TRIGONOMETRY = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_FUNCTIONS: dict[str, Any] = (
    {name: getattr(np, name) for name in ("abs", "sqrt", "exp", "log", "log10", "floor", "ceil", "where")}
    | {name: getattr(np, name) for name in _TRIGONOMETRY}
    | {prefix + name: getattr(np, f"arc{name}") for name in _TRIGONOMETRY for prefix in ("a", "arc")}
    | {"ln": np.log, "pow": np.power, "min": np.minimum, "max": np.maximum}
)


class _Formula(NamedTuple):
    text: str


class _Range(NamedTuple):
    lower: float
    upper: float
    meaning: Any
    """A label, a number, a formula or another conversion."""


class Physical(NamedTuple):
    values: pa.Array
    labels: pa.Array | None = None
    """For a channel that labels some values and scales the others, the label of each that is NULL."""


def physical(raw: Raw, conversion: Any, is_wide: bool) -> Physical:
    """Convert raw values. Numbers become doubles, but for unscaled integers if `is_wide`."""
    if isinstance(raw, pa.Array):
        return Physical(_translate(raw, conversion))
    if not _scales(conversion):
        return Physical(pa.array(raw if is_wide else raw.astype(np.float64)))
    with np.errstate(all="ignore"):
        values, labels = _apply(raw, conversion)
    if labels is None:
        return Physical(pa.array(values))
    texts = pa.array(labels, pa.string())
    numbers = pa.array(values, mask=np.isnan(values))
    return Physical(numbers, texts if labelled_ranges(conversion) or _default_label(conversion) else None)


def labels_of(conversion: Any) -> tuple[dict[int, str], list[str]]:
    """The labels by raw value, and a phrase for each label that such a list cannot hold."""
    labels: dict[int, str] = {}
    others = []
    for lower, upper, text in labelled_ranges(conversion):
        if 0 <= upper - lower < _MAX_LISTED_RANGE and lower % 1 == upper % 1 == 0:
            labels = dict.fromkeys(range(int(lower), int(upper) + 1), text) | labels
        else:
            others.append(f"{lower:.15g} to {upper:.15g}: {text}")
    return labels, others


def labelled_ranges(conversion: Any) -> list[_Range]:
    ranges, default = _table(conversion)
    own = [entry for entry in ranges if isinstance(entry.meaning, str) and entry.meaning]
    parts = [default, *(entry.meaning for entry in ranges)]
    return own + [entry for part in parts if _kind(part) for entry in labelled_ranges(part)]


def unit_of(conversion: Any) -> str:
    """The unit of a conversion, or of the first part of it that has one."""
    ranges, default = _table(conversion)
    parts = [conversion, default, *(entry.meaning for entry in ranges)]
    return next((part.unit for part in parts if getattr(part, "unit", "")), "")


def _kind(conversion: Any) -> int:
    """As MDF 4 numbers them. 0 changes nothing."""
    kind: int | None = getattr(conversion, "conversion_type", None)
    if kind is None:
        return 0
    return _VERSION_3_KINDS.get(kind, -1) if _is_version_3(conversion) else kind


def _is_version_3(conversion: Any) -> bool:
    return bool(conversion.id == b"CC")


def _default_label(conversion: Any) -> bool:
    default = _table(conversion)[1]
    return isinstance(default, str) and bool(default)


def _scales(conversion: Any) -> bool:
    """Whether it gives any value another number, or sets some apart as numbers beside its labels."""
    kind = _kind(conversion)
    if kind in (_VALUE_TO_TEXT, _RANGE_TO_TEXT):
        ranges, default = _table(conversion)
        parts = [default, *(entry.meaning for entry in ranges)]
        numbers = [part for part in parts if not isinstance(part, str)]
        is_enumeration = bool(numbers) and _is_enumeration(conversion)
        return any(
            _scales(part) or not (is_enumeration or _kind(part) in (_VALUE_TO_TEXT, _RANGE_TO_TEXT))
            for part in numbers
        )
    if isinstance(conversion, _Formula):
        return True
    return (conversion.a, conversion.b) != (1, 0) if kind == _LINEAR else kind not in (0, _BIT_FIELD)


def _is_enumeration(conversion: Any) -> bool:
    """Tools that decode with a DBC give even a list of states a factor of 1. Its first values tell it from markers."""
    ranges = labelled_ranges(conversion)
    return len({text for lower, upper, text in ranges for value in range(3) if lower <= value <= upper}) > 1


def _table(conversion: Any) -> tuple[list[_Range], Any]:
    """The ranges of a conversion that has some, and the meaning of all other values."""
    kind = _kind(conversion)
    if kind not in (_RANGE_TO_VALUE, _VALUE_TO_TEXT, _RANGE_TO_TEXT):
        return [], ""
    is_old, parts = _is_version_3(conversion), conversion.referenced_blocks

    def meaning(part: Any) -> Any:
        if not isinstance(part, bytes | None):
            return part
        text = (part or b"").partition(b"\0")[0].decode("latin-1" if is_old else "utf-8", "replace").strip()
        formula = _INCA_FORMULA.search(text) if is_old else None
        return _Formula((formula[1] or formula[2]).replace("{X}", "X")) if formula else text

    ranges: list[_Range] = []
    bounds = ("param_val" if is_old else "val",) * 2 if kind == _VALUE_TO_TEXT else ("lower", "upper")
    while hasattr(conversion, f"{bounds[0]}_{(n := len(ranges))}"):
        if kind == _RANGE_TO_VALUE:
            part = conversion[f"phys_{n}"]
        else:
            part = conversion[f"text_{n}"] if is_old and kind == _VALUE_TO_TEXT else parts.get(f"text_{n}")
        ranges.append(_Range(conversion[f"{bounds[0]}_{n}"], conversion[f"{bounds[1]}_{n}"], meaning(part)))
    return ranges, conversion.default if kind == _RANGE_TO_VALUE else meaning(parts.get("default_addr"))


def _apply(raw: NDArray[Any], meaning: Any) -> tuple[NDArray[np.float64], NDArray[np.object_] | None]:
    """The numbers, with NaN for those that are labelled, and the labels if it is a table that may have any."""
    kind = _kind(meaning)
    if isinstance(meaning, str):
        return np.full(len(raw), np.nan), np.full(len(raw), meaning or None, object)
    if isinstance(meaning, float | int):
        return np.full(len(raw), float(meaning)), None
    if isinstance(meaning, _Formula) or kind == _FORMULA:
        return _evaluate(_formula_of(meaning), raw.astype(np.float64)), None
    if kind in (_RANGE_TO_VALUE, _VALUE_TO_TEXT, _RANGE_TO_TEXT):
        return _look_up(raw, meaning)
    if kind in _ARITHMETIC:
        return np.asarray(meaning.convert(raw.astype(np.float64)), np.float64), None
    if kind in (0, _BIT_FIELD):
        return raw.astype(np.float64), None
    raise UnreadableError("its kind of conversion is not supported")


def _look_up(raw: NDArray[Any], conversion: Any) -> tuple[NDArray[np.float64], NDArray[np.object_]]:
    """In MDF 4 a range of floats excludes its upper bound. Where ranges overlap, the first counts."""
    ranges, default = _table(conversion)
    is_open = raw.dtype.kind == "f" and not _is_version_3(conversion)
    distinct, positions = np.unique(raw, return_inverse=True)
    chosen = np.full(len(distinct), len(ranges))
    for index, (lower, upper, _) in reversed(list(enumerate(ranges))):
        end = np.searchsorted(distinct, upper, "left" if is_open and lower < upper else "right")
        chosen[np.searchsorted(distinct, lower) : end] = index
    values, labels = np.empty(len(distinct)), np.full(len(distinct), None, object)
    for index in np.unique(chosen).tolist():
        these = chosen == index
        meaning = ranges[index].meaning if index < len(ranges) else default
        values[these], labels[these] = _apply(distinct[these], meaning)
    return values[positions], labels[positions]


def _formula_of(meaning: Any) -> str:
    """In MDF 3 asammdf turns every x into X1, that of `exp` too, so the text is taken as it was written."""
    if isinstance(meaning, _Formula):
        return meaning.text
    if _is_version_3(meaning):
        return str(meaning.formula_field.partition(b"\0")[0], "latin-1")
    return str(meaning.formula)


def _evaluate(formula: str, x: NDArray[np.float64]) -> NDArray[np.float64]:
    names: dict[str, Any] = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan}
    names |= dict.fromkeys(("x", "x1", "x11"), x)  # asammdf writes X1 as X11 when it converts to MDF 3

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return np.float64(number)
            case ast.Name(name):
                return names[name]
            case ast.UnaryOp(operator, operand):
                return _OPERATORS[type(operator)](value(operand))
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return np.float64(_OPERATORS[type(operator)](value(left), value(right)))
            case ast.Call(ast.Name(name), arguments, []) if len(arguments) == getattr(
                _FUNCTIONS[name], "nin", 3
            ):
                return _FUNCTIONS[name](*map(value, arguments))
        raise SyntaxError

    try:
        tree = ast.parse(formula.strip("\0 \t\r\n").lower().replace("^", "**"), mode="eval")
        return np.array(np.broadcast_to(value(tree.body), x.shape), np.float64)
    except (SyntaxError, KeyError, ValueError, OverflowError, RecursionError):
        raise UnreadableError(f"its formula {formula!r:.80} cannot be evaluated") from None


def _translate(raw: pa.Array, conversion: Any) -> pa.Array:
    """Apply a table whose keys are texts."""
    kind = _kind(conversion)
    if raw.type != pa.string() or kind not in (_TEXT_TO_VALUE, _TEXT_TO_TEXT):
        return raw
    texts = {
        name: (part or b"").partition(b"\0")[0].decode(errors="replace")
        for name, part in conversion.referenced_blocks.items()
    }
    if kind == _TEXT_TO_VALUE:
        table = {texts[f"text_{n}"]: conversion[f"val_{n}"] for n in range(conversion.val_param_nr - 1)}
        default, output = conversion.val_default, pa.float64()
    else:
        count = (conversion.ref_param_nr - 1) // 2
        table = {texts[f"input_{n}_addr"]: texts[f"output_{n}_addr"] for n in range(count)}
        default, output = texts.get("default_addr") or raw, pa.string()
    found = pc.index_in(raw, pa.array(table.keys(), pa.string()))
    return pc.coalesce(pa.array(table.values(), output).take(found), default)
