"""Results go to standard output; progress, remarks and errors go to standard error."""

import json
import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from calibrant.core import progress
from calibrant.core.saving import Json, plain

# An operating point such as "sensitivity=0.9" stands in quotes, and is a value.
_OPTION = re.compile(
    r"(?<!\")\b(ignore_index|input_type|class_axis|batch|per_label|upsample|reduce_zero_label|label_key|key|check_axes|id|target"
    r"|columns|positive|device|decisions|method|preserve|delimiter|sheet|groups|names|overwrite|like|dtype|reverse_axes"
    r"|label_threshold|missing|images|level|sensitivity|review|old_prevalence|by)=(['\"]?)([\w.:-]*\w)\2"
)
_QUIET_SECONDS = 0.3


def in_option_words(message: str) -> str:
    """Messages name Python's keyword arguments; here the same settings are options."""

    def option(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[3]
        return {"True": f"--{name}", "False": f"--no-{name}", "None": f"--{name} none"}.get(value, f"--{name} {value}")

    return _OPTION.sub(option, message).replace("input_type", "--input-type")


def remark(message: str) -> None:
    print("".join(c if c.isprintable() else " " for c in message), file=sys.stderr)


class _Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        remark(record.getMessage())


def show_log() -> None:
    progress.LOG.handlers[:] = [_Remarks()]
    progress.LOG.setLevel(logging.INFO)


def result(text: object, content: Json, *, as_json: bool) -> None:
    print(json.dumps(plain(content), indent=1) if as_json else text)


@contextmanager
def progress_bars() -> Iterator[None]:
    """Show a bar for each loop that lasts, if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bars = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)

    def show(items: Iterable[Any], description: str, total: int | None) -> Iterator[Any]:
        task, start = None, time.monotonic()
        try:
            for done, item in enumerate(items):
                if task is None and time.monotonic() - start > _QUIET_SECONDS:
                    bars.start()
                    task = bars.add_task(escape(description), total=total)
                if task is not None:
                    bars.update(task, completed=done)
                yield item
        finally:
            if task is not None:
                bars.remove_task(task)
                if not bars.tasks:
                    bars.stop()

    token = progress.display.set(show)
    try:
        yield
    finally:
        progress.display.reset(token)
        bars.stop()
