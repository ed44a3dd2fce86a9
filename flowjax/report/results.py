"""Output rows that show as the report in a notebook."""

import html
from typing import Any


class Results(list[dict[str, Any]]):
    """A plain list of rows, in input order."""

    def _repr_html_(self) -> str | None:
        from flowjax.report.page import render_report  # jinja2 is not needed until now

        if not self:
            return None
        # The sandbox gives the page no access to the notebook around it.
        return (
            '<iframe sandbox="allow-scripts" style="width:100%;height:48rem;border:0" '
            f'title="flowjax report" srcdoc="{html.escape(render_report(self))}"></iframe>'
        )
