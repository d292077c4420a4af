"""The templates of the report and the feedback."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from helpers.course.grading.messages import as_html, prose


def render(template: str, **values: object) -> bytes:
    return _pages.get_template(template).render(**values).encode()


_pages = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_pages.filters.update(number=lambda value: f"{round(value, 2):g}", prose=prose, message=as_html)
