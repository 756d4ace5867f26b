"""calibrant as a scikit-learn classifier. Only this package imports scikit-learn."""

from calibrant.core.errors import import_extra

import_extra("sklearn", "sklearn")

from calibrant.sklearn.classifier import CalibratedClassifier  # noqa: E402

__all__ = ["CalibratedClassifier"]
