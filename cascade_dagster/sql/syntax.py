"""Parses a query with sqlglot, and ties errors to their place in its text."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import pairwise
from typing import Any

from sqlglot import Token, TokenType, errors, exp
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.parsers.duckdb import DuckDBParser

from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError, explain

Syntax = Any
"""A node of sqlglot's tree. Its arguments are untyped."""

_FUNCTIONS_WITH_KEYWORDS = ("CAST", "TRY_CAST", "EXTRACT", "SUBSTRING", "TRIM", "POSITION")
_RENAMED = "\0"


class SqlError(CascadeError):
    """A mistake at an offset in the query's text."""

    def __init__(self, message: str, offset: int = 0) -> None:
        super().__init__(message)
        self.offset = offset


def parse(text: str) -> Syntax:
    try:
        statements = _parse_with_plain_calls(text)
    except errors.TokenError as error:
        raise SqlError("a quote or a comment is not closed", len(text.rstrip())) from error
    except errors.ParseError as error:
        details = error.errors[0]
        earlier_lines = text.splitlines(keepends=True)[: details["line"] - 1]
        offset = sum(map(len, earlier_lines)) + details["col"] - len(details["highlight"])
        raise SqlError(f"syntax error at {details['highlight']!r}", max(offset, 0)) from None
    queries = [statement for statement in statements if statement and not isinstance(statement, exp.Semicolon)]
    if len(queries) != 1 or not isinstance(queries[0], exp.Query | exp.Values):
        raise SqlError("expected exactly one SELECT")
    return queries[0]


def _parse_with_plain_calls(text: str) -> list[Syntax]:
    """Leaves each call as it was written. sqlglot would merge functions that only nearly mean the same.

    Its compiled parser, which dagster-dbt installs, cannot be subclassed. So the tokens are changed: a comment asks for
    a plain call, and a function with a grammar of its own gets another name until the tree is made.
    """
    dialect = DuckDB()
    dialect.INDEX_OFFSET = 0  # Otherwise some releases would shift a list's constant indexes, and only those.
    tokens = dialect.tokenize(text)
    for token, following in pairwise(tokens):
        name = token.text.upper()
        if following.token_type == TokenType.R_PAREN:
            following.comments = [*following.comments, exp.SQLGLOT_ANONYMOUS]
        elif following.token_type == TokenType.L_PAREN and token.token_type != TokenType.STRING:
            has_grammar = name in DuckDBParser.FUNCTION_PARSERS and name not in _FUNCTIONS_WITH_KEYWORDS
            token.text += _RENAMED if has_grammar else ""
    statements = DuckDBParser(dialect=dialect).parse(list(_with_slice_starts(tokens)), text)
    for statement in filter(None, statements):
        for node in statement.walk():
            node.comments = [comment for comment in node.comments or () if comment != exp.SQLGLOT_ANONYMOUS]
            if isinstance(node, exp.Anonymous | exp.Identifier) and isinstance(node.this, str):
                node.set("this", node.this.removesuffix(_RENAMED))
    return statements


def _with_slice_starts(tokens: Sequence[Token]) -> Iterator[Token]:
    """Turns `l[:n]` into `l[1:n]`. Some releases would take its `:n` for a parameter, and so the slice for an index."""
    yield from tokens[:1]
    for previous, token in pairwise(tokens):
        if (previous.token_type, token.token_type) == (TokenType.L_BRACKET, TokenType.COLON):
            yield Token(TokenType.NUMBER, "1", token.line, token.col, token.start, token.end)
        yield token


def error_at(node: Syntax, message: str) -> SqlError:
    """Only names and literals know their place, so a node is where the first of those in it or around it is."""
    while node is not None:
        offsets = [part.meta["start"] for part in node.walk() if "start" in part.meta]
        if offsets:
            return SqlError(message, min(offsets))
        node = node.parent
    return SqlError(message)


@contextmanager
def located(node: Syntax) -> Iterator[None]:
    """Gives the node's place to an error in the block that has none yet."""
    try:
        yield
    except SqlError:
        raise
    except (CascadeError, *LIBRARY_ERRORS) as error:
        origin = getattr(error, "origin", None)  # A node's own check has named the stage already.
        raise error_at(node, explain(error).removeprefix(str(origin.error("")) if origin else "")) from None


def unsupported(node: Syntax) -> SqlError:
    return error_at(node, f"{node.key.upper()} is not supported here")


def allow(node: Syntax, *arguments: str) -> None:
    """Refuses a node that has any other argument, so that no part of a query is ever ignored."""
    for name, value in node.args.items():
        if name not in arguments and (isinstance(value, exp.Expr) or value):
            part = value[0] if isinstance(value, list) else value
            message = f"{name.strip('_').upper()} is not supported in {node.key.upper()}"
            raise error_at(part if isinstance(part, exp.Expr) else node, message)


def unknown(node: Syntax, problem: str, name: str, known: Iterable[str]) -> SqlError:
    """Returns an error that suggests the nearest of the known names."""
    spellings = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1)
    return error_at(node, f"{problem}; did you mean {spellings[nearest[0]]!r}?" if nearest else problem)


def bare(node: Syntax) -> Syntax:
    """Returns the expression inside any parentheses."""
    while isinstance(node, exp.Paren):
        node = node.this
    return node


def call_name(node: Syntax) -> str | None:
    return node.name.lower() if isinstance(node, exp.Anonymous) else None


def own_parts(node: Syntax) -> Iterator[Syntax]:
    """Yields the parts of an expression, without what is inside its subqueries."""
    yield from node.walk(bfs=False, prune=lambda part: isinstance(part, exp.Query))


def has_subquery(node: Syntax) -> bool:
    return node.find(exp.Query) is not None


def terms(node: Syntax, connective: type[Syntax]) -> list[Syntax]:
    """Returns the operands of a chain of ANDs, or of ORs."""
    operands, pending = [], [node]
    while pending:
        term = bare(pending.pop())
        if isinstance(term, connective):
            pending += (term.expression, term.this)
        else:
            operands.append(term)
    return operands


def conjuncts(node: Syntax) -> list[Syntax]:
    """Returns conditions that all hold when this one does. What all branches of an OR share is one by itself."""
    conditions = []
    for term in terms(node, exp.And):
        branches = [terms(branch, exp.And) for branch in terms(term, exp.Or)]
        shared = [part for part in branches[0] if all(part in branch for branch in branches[1:])]
        rests = [[part for part in branch if part not in shared] for branch in branches]
        conditions += shared or [term]
        if shared and all(rests):
            conditions.append(_chain(exp.Or, [_chain(exp.And, rest) for rest in rests]))
    return conditions


def _chain(connective: type[Syntax], operands: list[Syntax]) -> Syntax:
    copies = (operand.copy() for operand in operands)
    return reduce(lambda left, right: connective(this=left, expression=right), copies)
