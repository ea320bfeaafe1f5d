"""The space of a search on the command line: as `search.space` writes it, or around the configured values."""

from collections.abc import Mapping
from typing import Any

from hydra.utils import get_object

from .configuration import RATES, ConfigError, flattened
from .errors import SetupError
from .search import Choice, Float, Int
from .search.space import Parameter
from .signatures import signature

FIELDS = ("low", "high", "log", "step", "type", "choices", "when")
WIDTHS = ("width", "hidden", "hidden_size", "hidden_dim", "hidden_units")
DEPTHS = ("depth", "num_layers", "n_layers")
_EXAMPLE = "'+search.space.model.lr={low:1e-4,high:1e-2,log:true}' or '+search.space.model.width=[64,128]'"


def read_space(written: Any) -> dict[str, Parameter]:
    """Keys may be dotted or nested. A key set to null is left out."""
    if not isinstance(written, Mapping):
        raise ConfigError(f"search.space={written} is not a space. Write each key as in {_EXAMPLE}.")

    def is_parameter(_: str, fields: Mapping[str, Any]) -> bool:
        return any(not isinstance(fields.get(name, {}), Mapping) for name in ("low", "high", "choices"))

    specs = flattened(written, is_parameter)
    return {key: _parameter(key, spec) for key, spec in specs.items() if spec not in (None, {})}


def _parameter(key: str, spec: Any) -> Parameter:
    fields: Any = {"choices": spec} if isinstance(spec, list) else spec
    if not isinstance(fields, dict):
        raise ConfigError(
            f"search.space.{key}={spec} is neither a range nor a list. Write it as in {_EXAMPLE}."
        )
    fields = {name: value for name, value in fields.items() if value is not None}
    allowed = (
        ("choices", "when") if "choices" in fields else tuple(name for name in FIELDS if name != "choices")
    )
    if fields.keys() - allowed or not ("choices" in fields or {"low", "high"} <= fields.keys()):
        raise ConfigError(
            f"search.space.{key} has {', '.join(fields)}. A range takes low and high, and may take log, "
            "step, type and when. A list takes choices, and may take when."
        )
    if not isinstance(fields.get("when", {}), dict) or fields.get("type", "int") not in ("int", "float"):
        raise ConfigError(f"search.space.{key} needs type:int or type:float, and when:{{KEY:VALUE}}.")
    if "when" in fields:
        fields["when"] = flattened(fields["when"])
    try:
        if "choices" in fields:
            return Choice(**fields)
        is_whole = all(type(fields.get(name, 1)) is int for name in ("low", "high", "step"))
        if is_whole and "type" not in fields and (fields["low"], fields["high"]) == (0, 1):
            raise SetupError("0 to 1 could be two integers or a whole range. Write 0.0 and 1.0, or [0,1].")
        kind = fields.pop("type", "int" if is_whole else "float")
        return Int(**fields) if kind == "int" else Float(**fields)
    except SetupError as error:
        raise ConfigError(f"search.space.{key}: {error}") from error


def space_around(settings: Mapping[str, Any]) -> tuple[dict[str, Parameter], dict[str, Any]]:
    """A space for the arguments that have the usual names, and the setting nearest to the configured one.

    What a tuner or the chosen optimizer takes care of is left out.
    """
    has_rate = settings["optimizer"]["_target_"] is None and settings["lr_tuner"]["_target_"] is None
    is_untuned = settings["tuner"]["_target_"] is None and settings["optimizer"]["_target_"] is None
    space: dict[str, Parameter] = {}
    first: dict[str, Any] = {}
    model = _arguments(settings["model"])
    arguments = {f"model.{name}": value for name, value in model.items()}
    arguments["data.batch_size"] = _arguments(settings["data"]).get("batch_size")
    for key, value in arguments.items():
        name, first[key] = key.partition(".")[2], value
        is_count, is_number = type(value) is int and value > 0, type(value) in (int, float)
        is_sizes = isinstance(value, list | tuple) and value and all(type(size) is int for size in value)
        if name in RATES and has_rate and is_number and value > 0:
            space[key] = Float(float(f"{value / 10:.12g}"), float(f"{value * 10:.12g}"), log=True)
        elif name in (*WIDTHS, "batch_size") and is_count:
            space[key] = Int(max(1, value // 2), 2 * value, log=True)
        elif name in DEPTHS and is_count:
            space[key] = Int(max(1, value - 1), value + 1)
        elif name in ("widths", "channels") and is_sizes:
            # A list of dropout rates fixes the number of layers.
            may_deepen = name == "widths" and not isinstance(model.get("dropout"), list | tuple)
            shapes = [value[:-1], value, [*value, value[-1]]] if may_deepen else [value]
            sizes = {
                tuple(max(1, int(n * f)) for n in shape) for shape in shapes if shape for f in (0.5, 1, 2)
            }
            space[key], first[key] = Choice([list(each) for each in sorted(sizes)]), list(value)
        elif name == "dropout" and settings["tuner"]["_target_"] is None and is_number:
            space[key] = Float(0.0, max(0.6, value))
        elif name == "weight_decay" and is_untuned and is_number:
            first[key] = max(value, 1e-6)
            space[key] = Float(1e-6, max(1e-2, 10 * value), log=True)
    return space, {key: first[key] for key in space}


def _arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """The configured arguments of a `_target_`, over the defaults in its signature."""
    try:
        parameters = signature(get_object(options["_target_"])).parameters
    except ImportError, ValueError, TypeError, KeyError:
        return dict(options)  # Building it will say what is wrong.
    return {name: parameter.default for name, parameter in parameters.items()} | dict(options)


def require_some(space: Mapping[str, Parameter]) -> None:
    if not space:
        known = ", ".join((*RATES, *WIDTHS, *DEPTHS, "widths", "channels", "batch_size"))
        raise ConfigError(
            f"There is nothing to search. search.space is empty, and search.auto knows only {known}. Add "
            f"keys as in {_EXAMPLE}."
        )
