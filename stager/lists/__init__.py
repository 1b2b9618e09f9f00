"""Reads the lists of names that people keep, as a stream of entries.

Each format is read as a table (`rows`), whose cells are reached by paths (`paths`). One step
(`naming`) then filters the rows and fills in the names that the user asked for (`query`).
"""

from stager.lists.formats import list_parts
from stager.lists.names import ListBase, Pattern
from stager.lists.naming import Labels
from stager.lists.query import Query
from stager.lists.reader import Part, read_given, read_list, read_lists, read_names
from stager.lists.rows import Account, cell_text, plain_value

__all__ = [
    "Account",
    "Labels",
    "ListBase",
    "Part",
    "Pattern",
    "Query",
    "cell_text",
    "list_parts",
    "plain_value",
    "read_given",
    "read_list",
    "read_lists",
    "read_names",
]
