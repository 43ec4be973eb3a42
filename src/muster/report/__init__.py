"""The HTML page and the exported tables. They need no package but for Plotly's script."""
