"""The pages and their charts. They only read the store."""
