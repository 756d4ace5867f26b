"""`demo`."""

import shlex
from pathlib import Path


def demo(folder: Path = Path("calibrant-demo"), /) -> None:
    """Make up a segmentation, a multi-label model and a blend, write their files, and calibrate each.

    Example: calibrant demo my-demo

    Args:
        folder: A new or empty folder, or one from an earlier demo.
    """
    from calibrant.cli.main import app
    from calibrant.demo.files import write_examples

    for title, commands in write_examples(folder).items():
        print(f"\n== {title} ==")
        for command in commands:
            print(f"\n$ calibrant {shlex.join(command)}", flush=True)
            app(command, result_action="return_value")
    print(f"\nOpen the pages in {folder}: segmentation.html, review/review.html, multilabel.html and blend.html.")
