"""The oldest format that can be migrated. A new store is made from `tables.py` instead."""

revision = "0001"
down_revision = None
