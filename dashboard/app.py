"""The script that Streamlit runs. Its one argument is the store; without any, it is the example."""

import sys

from dashboard.pages import show

show(next(iter(sys.argv[1:]), None))
