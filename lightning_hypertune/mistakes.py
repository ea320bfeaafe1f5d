"""Telling a user's mistake from a fault in the code, and wording it for the command line."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError
from torch.multiprocessing import ProcessRaisedException

from lightning_hypertune.recipes.files import DataError

from .configuration import ConfigError, flattened, guess, place_of
from .errors import SetupError

_FULL_ERROR = "HYDRA_FULL_ERROR"
# By name, since each Lightning package has its own class, and of a spawned rank's error there is only text.
_REFUSALS = {ConfigError.__name__, DataError.__name__, SetupError.__name__, "MisconfigurationException"}
_BAD_PATHS = {"FileNotFoundError", "IsADirectoryError", "NotADirectoryError", "PermissionError"}
_RESTORING = re.compile(r'checkpoint_connector\.py", line \d+, in (resume_start|restore_\w+)')
_IN_LIGHTNING = re.compile(r"\b(lightning.(pytorch|fabric)|pytorch_lightning|lightning_fabric)\b")
_composing = ExitStack()


@contextmanager
def composing() -> Iterator[None]:
    """Until `job_began`, Hydra reads only the user's arguments and files, so any error is a mistake in them.

    Hydra would print most with a traceback. It raises them instead only under HYDRA_FULL_ERROR.
    """
    if os.environ.get(_FULL_ERROR) == "1":
        yield
        return
    os.environ[_FULL_ERROR] = "1"
    with _composing:
        _composing.callback(os.environ.pop, _FULL_ERROR, None)
        try:
            yield
        except Exception as error:
            if _FULL_ERROR not in os.environ:
                raise
            print(_of_composing(error), file=sys.stderr)
            sys.exit(1)


def job_began() -> None:
    _composing.close()


def _of_composing(error: Exception) -> str:
    cause = error.__cause__
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and isinstance(cause.parent_node, DictConfig):
        # Hydra's advice is to add a plus, which for a slip of the pen makes an option that nothing reads.
        key = str(cause.full_key)
        section = key.removesuffix(str(cause.key))
        siblings = OmegaConf.to_container(cause.parent_node)
        assert isinstance(siblings, dict)
        known = [f"{section}{name}" for name in (*siblings, *flattened(siblings))]
        plus = f" An argument that it does not list takes a plus: +{key}=VALUE." * bool(section)
        return f"There is no option {key}.{guess(key, known)} `--cfg job` lists the options.{plus}"
    if isinstance(error, MissingConfigException):
        name, text = error.missing_cfg_file or "", str(error).partition("Config search path")[0].strip()
        if "submitit" in name:
            return "hydra/launcher=slurm needs an extra. Run: pip install 'lightning-hypertune[slurm]'"
        return f"{text}\nFor a file of your own, FOLDER/{name}.yaml, add --config-dir FOLDER."
    if isinstance(error, OSError):
        return f"{error}. Check hydra.run.dir, and the other paths in the command."
    if type(error).__module__.startswith("yaml."):
        return f"A configuration file is not valid YAML. Correct it where this points:\n{error}"
    return str(error)


def message_for(error: Exception, resume: object) -> str | None:
    """What to print if a job's `error` rejects the user's input. A fault in the code keeps its traceback."""
    trace, kind, text = "".join(traceback.format_tb(error.__traceback__)), type(error).__name__, str(error)
    kinds = {base.__name__ for base in type(error).__mro__}
    if isinstance(error, ProcessRaisedException):
        trace = text.rpartition("Traceback (most recent call last):")[2]
        if last := re.search(r"^(?:[\w.]+\.)?(\w+):? ?(.*)", trace, re.MULTILINE | re.DOTALL):
            kind, text = last[1], last[2].strip()
        kinds = {kind}
    files = re.findall(r'^  File "(.*)", line', trace, re.MULTILINE)
    if kinds & _REFUSALS:
        return text + "\nLog it, or add monitor=NAME with one of those." * ("the monitored key" in text)
    if resume is not None and (step := _RESTORING.search(trace)):
        return _of_resuming(resume, kind, text, was_read=step[1] != "resume_start")
    if isinstance(name := error.__cause__, NameError) and "is_param_in_hook_signature" in trace:
        return (
            f"Lightning reads the annotations of your steps, and {name}. Import it outside "
            "`if TYPE_CHECKING`, or begin that file with `from __future__ import annotations`."
        )
    if kinds & _BAD_PATHS:
        return f"{text}{place_of(trace)}. Correct the path; a relative one starts at {os.getcwd()}."
    # Lightning rejects some Trainer arguments only once the fit has begun, with a plain ValueError.
    return text if kind == "ValueError" and _IN_LIGHTNING.search(files[-1]) else None


def _of_resuming(resume: object, kind: str, text: str, *, was_read: bool) -> str:
    if was_read:
        cause = "\n".join(line[:200] for line in text.splitlines()[:3])
        return (
            f"resume={resume} does not fit this run. {kind}: {cause}\nRepeat the recipe, model and optimizer "
            "of the run that wrote it. Its folder has them in .hydra/overrides.yaml."
        )
    if held := re.search(r"Unsupported global: GLOBAL (\S+)", text):
        return (
            f"resume={resume} holds a {held[1]}, which torch does not load unasked. If you trust the file, "
            "set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
        )
    return (
        f"resume={resume} is damaged, or is not a Lightning checkpoint ({kind}). Give a good copy of a run's "
        "checkpoints/last.ckpt, or its best.ckpt."
    )
