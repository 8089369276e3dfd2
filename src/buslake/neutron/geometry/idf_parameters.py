"""The <parameter> elements that move a component of a Mantid instrument definition."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from xml.etree.ElementTree import Element

import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.geometry.idf_locations import cartesian, number
from buslake.neutron.geometry.model import Floats, MotorValue, rotation
from buslake.neutron.records import Motor

MAX_EQUATION = 500
STATISTICS = ("first_value", "last_value", "minimum", "maximum", "median", "mean")

_MOVING = {
    "x",
    "y",
    "z",
    "r-position",
    "t-position",
    "p-position",
    "rotx",
    "roty",
    "rotz",
    "scalex",
    "scaley",
}
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    **{name: getattr(math, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    **{name: getattr(math, name) for name in ("sinh", "cosh", "tanh", "sqrt", "exp", "log2", "log10")},
    "ln": math.log,
    "abs": abs,
    "min": min,
    "max": max,
    "sign": np.sign,
    "rint": lambda value: float(math.floor(value + 0.5)),
}


def moving(*elements: Element) -> dict[str, Element]:
    """The parameters in some elements that move a component, by name. Of two with one name the later counts."""
    return {
        name: parameter
        for element in elements
        for parameter in element.findall("parameter")
        if (name := parameter.get("name", "")) in _MOVING and len(parameter)
    }


def validity(element: Element) -> tuple[datetime, datetime]:
    dates = (element.get("valid-from") or "0001-01-01", element.get("valid-to") or "9999-01-01")
    first, last = (at.replace(tzinfo=at.tzinfo or UTC) for at in map(datetime.fromisoformat, dates))
    return first, last


def value_in(parameter: Element, start: datetime, value_of: MotorValue) -> float:
    """A parameter's fixed value at a run's start, or else what its equation makes of its log's value."""
    dated = [(validity(value), value) for value in parameter.findall("value")]
    if valid := [(first, value) for (first, last), value in dated if first <= start <= last]:
        return number(max(reversed(valid), key=lambda pair: pair[0])[1], "val")
    log = parameter.find("logfile")
    if log is None or not log.get("id"):
        raise BadInputError(f"the parameter {parameter.get('name')} has no value")
    statistic = re.sub(r"^position\s+1$", "first_value", log.get("extract-single-value-as") or "mean")
    if statistic not in STATISTICS:
        raise BadInputError(f"extract-single-value-as={statistic!r} is not known")
    value = value_of(Motor(log.get("id", ""), statistic=statistic))
    return value if math.isnan(value) else evaluate(log.get("eq") or "value", value)


def evaluate(equation: str, value: float) -> float:
    """The result of an equation in Mantid's notation. Nothing but arithmetic is run."""
    names = {"value": value, "_pi": math.pi, "_e": math.e}

    def result(node: ast.expr) -> float:
        match node:
            case ast.Constant(float() | int() as constant):
                return float(constant)
            case ast.Name(name):
                return names[name]
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](result(operand))
            case ast.BinOp(left, sign, right):
                return _OPERATORS[type(sign)](result(left), result(right))
            case ast.Call(ast.Name(name), arguments, []):
                return _FUNCTIONS[name](*map(result, arguments))
        raise ValueError

    if len(equation) > MAX_EQUATION:
        raise BadInputError(f"an equation is over the limit of {MAX_EQUATION} characters")
    try:
        return result(ast.parse(equation.replace("^", "**"), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, TypeError, ArithmeticError, RecursionError):
        raise BadInputError(f"the equation {equation!r} has no result for {value:g}") from None


def shifted(shifts: Floats, values: Mapping[str, float], radians_per_unit: float) -> Floats:
    """Positions in the parent's frame, with the coordinates that parameters replace."""
    shifts = shifts.copy()
    if "r-position" in values:
        angles = (values.get(name, 0) * radians_per_unit for name in ("t-position", "p-position"))
        shifts[:] = cartesian([values["r-position"], *angles])
    for column, axis in enumerate("xyz"):
        if axis in values:
            shifts[:, column] = values[axis]
    return shifts


def turned(turns: Floats, values: Mapping[str, float], radians_per_unit: float) -> Floats:
    """Orientations in the parent's frame. Any of rotx, roty and rotz replaces the whole of one."""
    if values.keys() & {"rotx", "roty", "rotz"}:
        x, y, z = (
            rotation(axis, values.get(f"rot{name}", 0) * radians_per_unit)
            for name, axis in zip("xyz", np.eye(3), strict=True)
        )
        turns = (x @ y @ z)[:3, :3]
    return turns * (values.get("scalex", 1), values.get("scaley", 1), 1)
