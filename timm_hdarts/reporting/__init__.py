"""Cell drawings, charts and the HTML report."""
