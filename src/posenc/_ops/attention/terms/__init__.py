"""What can be added to the scores: a file for each kind of `Term`."""

from posenc._ops.attention.call import Call
from posenc._ops.attention.terms.table import Table


def prepared(call: Call) -> Call:
    """With the work done that every block would repeat, and with all its tables summed into one, which comes first."""
    terms = [term.prepared(call) for term in call.terms]
    if len(terms) < 2:
        return call.replace(terms=tuple(terms))
    tables = [term for term in terms if isinstance(term, Table)]
    if len(tables) > 1:
        tables = [tables[0].replace(table=sum([term.table for term in tables]), is_linear=False)]
    return call.replace(terms=(*tables, *[term for term in terms if not isinstance(term, Table)]))
