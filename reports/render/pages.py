"""The Jinja environment of every page. Whatever is not Markup is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from stepmark.reports import text

_ENVIRONMENT = Environment(
    loader=PackageLoader("stepmark.reports.render"),
    autoescape=True,
    extensions=["jinja2.ext.do"],
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(number=text.number, duration=text.duration, size=text.size, counted=text.counted)


def render(template: str, **values: Any) -> str:
    """Fills a file of templates/. Write the page as UTF-8."""
    return text.printable(_ENVIRONMENT.get_template(template).render(**values))
