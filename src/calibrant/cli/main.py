"""The commands, and what becomes of their warnings and errors."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from cyclopts import App

from calibrant import __version__
from calibrant.cli.apply import apply
from calibrant.cli.blend import blend
from calibrant.cli.console import in_option_words, progress_bars, remark, show_log
from calibrant.cli.demo import demo
from calibrant.cli.evaluate import evaluate
from calibrant.cli.fit import fit
from calibrant.cli.review import review
from calibrant.evaluation.result import SELF_GRADED

app = App(
    name="calibrant",
    version=__version__,
    help="Make a trained model's probabilities trustworthy, without retraining it.\n\nExample: calibrant demo",
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
)
_COMMANDS: list[Callable[..., None]] = [demo, fit, apply, review, evaluate, blend]
for order, command in enumerate(_COMMANDS):
    app.command(command, sort_key=order)


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    show_log()
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = _show_warning
        try:
            with progress_bars():
                app(arguments, result_action="return_value")
        except KeyboardInterrupt:
            remark("Interrupted. No file was left half written; apply --resume goes on where it stopped.")
            return 130
        except BrokenPipeError:
            return 141
        except OSError as error:
            remark(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
        except MemoryError:
            remark("Error: out of memory. Lower --memory, or use smaller cases.")
        except (ValueError, ImportError) as error:
            remark(f"Error: {in_option_words(str(error))}")
        except Exception as error:
            remark(f"Error: {type(error).__name__}: {error}")
        else:
            return 0
    return 1


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    advice = " Pass --cross-fit for that." if str(message).endswith(SELF_GRADED) else ""
    remark(f"Warning: {in_option_words(str(message))}{advice}")
