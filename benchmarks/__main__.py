"""Run every benchmark, or those named: `python -m benchmarks softmax.fit blend`. The output is Markdown."""

import importlib
import sys
import warnings

SUITES = [
    "default",
    "neural",
    "review",
    "softmax",
    "quality",
    "multilabel",
    "classifiers",
    "blend",
    "blend_quality",
    "scale",
    "evaluation",
    "corners",
    "gpu",
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for choice in sys.argv[1:] or SUITES:
        suite, _, only = choice.partition(".")
        module = importlib.import_module(f"benchmarks.{suite}")
        for benchmark in [getattr(module, only)] if only else module.BENCHMARKS:
            benchmark()
