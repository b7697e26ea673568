"""HTML pages that need nothing but themselves, from templates that escape every value."""

import jinja2
from markupsafe import Markup

from evrm.core.units import printable


def render(package: str, template: str, **values: object) -> str:
    """Fill a template of `package`, which may build on `page.html` and `parts.html` from here."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(p) for p in (package, "evrm.views")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(values)
