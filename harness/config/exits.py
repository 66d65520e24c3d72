"""How a command ends when the cause is not a bug: one message, an exit code and no traceback."""

import errno
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from harness.errors import UserError

MISTAKE, INTERRUPTED, PIPE_CLOSED = 2, 130, 141
STORAGE_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES}
MAX_NESTING = 50
PARSERS = {"antlr4", "json", "omegaconf", "yaml"}


@contextmanager
def user_errors() -> Iterator[None]:
    """Exit with a message on a user's mistake or Ctrl-C. Also a decorator: `@user_errors()`."""
    try:
        with as_user_errors():
            yield
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(MISTAKE) from None
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(INTERRUPTED) from None
    except BrokenPipeError:  # as in `--help | head`
        raise SystemExit(PIPE_CLOSED) from None


@contextmanager
def as_user_errors() -> Iterator[None]:
    """Turn what Hydra and the file system refuse into UserError."""
    try:
        yield
    except OverrideParseException as error:
        raise UserError(
            f"Cannot read the override {error.override!r}. Write key=value, and quote a value that holds "
            "anything but plain letters, digits and /._-, as in \"dataset.path='my prompts (1).jsonl'\"."
        ) from error
    except MissingConfigException as error:
        cause = str(error).partition("\nConfig search path")[0].strip()
        remedy = "Choose one that --help lists, or add your own folder with --config-dir."
        if "hydra/launcher/submitit" in cause:
            remedy = "Install the launcher: pip install 'specsweep[slurm]'."
        raise UserError(f"{cause}\n{remedy}") from error
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        cause = "\n".join(str(part) for part in (error, error.__cause__) if part and str(part))
        raise UserError(f"{cause}\nCorrect the override or config file; --help lists the keys.") from error
    except RecursionError as error:
        modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
        if PARSERS.isdisjoint(name.partition(".")[0] for name in modules):
            raise
        raise UserError(
            "An override, a config or a JSON file is nested too deeply to read, or refers to itself. "
            f"Keep it within {MAX_NESTING} levels."
        ) from None
    except OSError as error:
        if error.errno not in STORAGE_ERRORS:
            raise
        raise UserError(
            f"{error}. Free some space or check the folder's permissions, then run the command again."
        ) from error
