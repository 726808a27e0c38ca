"""The script that Streamlit runs. Its one argument is the store."""

import sys

import streamlit as st

from dashboard.views import tradeoffs
from orchestrator.store.connection import EmptyStoreError
from orchestrator.store.reader import Reader

st.set_page_config(page_title="qkvbench", layout="wide")
st.html("<style>.stMainBlockContainer { padding-top: 2.5rem; }</style>")
st.header("Quality against cache", anchor=False)
try:
    reader = Reader(sys.argv[1])
except EmptyStoreError:
    st.info("No results yet. Run `qkvbench init` and `qkvbench run`, then reload this page.")
else:
    tradeoffs.show(reader)
