"""A database for what grows with the data."""

import sqlite3


def scratch_database() -> sqlite3.Connection:
    return sqlite3.connect("", check_same_thread=False)
