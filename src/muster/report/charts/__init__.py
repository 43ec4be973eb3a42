"""The plots, as plain data that assets/page.js hands to Plotly."""
