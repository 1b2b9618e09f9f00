"""Reads the lists of names that people keep, as a stream of entries.

`reader` tells a file's format. Each format gives a table of `rows`, in which `columns` finds the
names. `naming` then builds the names that `query` asks for, and accounts for every row.
"""

from stager.lists.names import ListBase, Pattern
from stager.lists.naming import Account, Labels
from stager.lists.query import Query, Template
from stager.lists.reader import (
    Part,
    given_blocks,
    in_fixed_order,
    list_parts,
    read_given,
    read_lists,
    read_names,
    refuse_order_of_set,
)
from stager.lists.rows import cell_text, plain_value, values_at

__all__ = [
    "Account",
    "Labels",
    "ListBase",
    "Part",
    "Pattern",
    "Query",
    "Template",
    "cell_text",
    "given_blocks",
    "in_fixed_order",
    "list_parts",
    "plain_value",
    "read_given",
    "read_lists",
    "read_names",
    "refuse_order_of_set",
    "values_at",
]
