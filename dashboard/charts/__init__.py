"""Plain functions from data to a `Figure`. They know neither Streamlit nor the store."""
