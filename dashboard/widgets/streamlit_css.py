"""The style rules that depend on Streamlit's own CSS class names, which are not public.

Streamlit has no setting for any of these. A test fails if one of the names leaves its front end,
and pyproject.toml bounds its version.
"""

STYLE = """
/* Leave more of a laptop's screen to the charts. */
.stMainBlockContainer { padding: 4.6rem min(3rem, 4vw) 3rem; max-width: 92rem; }
/* Scale a chart as a whole, since its labels were laid out for one size. */
.stVegaLiteChart, .stVegaLiteChart .chart-wrapper { max-width: 100%; }
/* A chart's toolbar would cover our download buttons, and its own download has no caption. */
.stElementContainer:has(.stVegaLiteChart) .stElementToolbar { display: none; }
/* The browser refuses a file that is too large, and does not tell the server. */
.stMain:has([data-testid=stFileChips] > * > :last-child .stFileChip[aria-invalid]) {
  .st-key-sizes { display: none; }
  .st-key-refused { display: flex; }
}
/* The script that saves a download takes no space. */
.stElementContainer:has(.download-script) { display: none; }
"""
