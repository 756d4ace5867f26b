"""Fill in one of the pages that lie beside this file. Whatever is put into them stays text."""

import jinja2

from calibrant import __version__
from calibrant.core.saving import Json
from calibrant.core.text import cell


def render(name: str, content: Json) -> str:
    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(cell=cell)
    return environment.get_template(name).render(content, version=__version__)
