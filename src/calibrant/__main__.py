"""Start the command line. Nothing slow is imported here, so that Ctrl-C is handled from the first moment."""

import os
import signal
import sys

_INTERRUPTED = 130
# A job scheduler's request to stop cleans up just as Ctrl-C does.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main() -> None:
    _on_stop(lambda *_: os._exit(_INTERRUPTED))
    from calibrant.cli.main import run

    # A name that the terminal cannot show must not fail a finished job.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _on_stop(signal.default_int_handler)
        status = run(sys.argv[1:])
        _on_stop(signal.SIG_IGN)
    except KeyboardInterrupt:
        status = _INTERRUPTED
    sys.exit(status)


def _on_stop(handler: signal._HANDLER) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


if __name__ == "__main__":
    main()
