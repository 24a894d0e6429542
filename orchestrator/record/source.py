"""What a function says, whatever its comments, docstrings and layout."""

import ast
import dis
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

_CHANGING = {"append", "add", "extend", "update", "setdefault", "pop", "clear"}


@dataclass(frozen=True)
class _File:
    #: The text of each function, by its compiled code.
    functions: dict[CodeType, str]
    written_globals: frozenset[str]


def normal_form(code: CodeType) -> str:
    """Its source, which is the same under every Python; else, if there is none or it has been edited since it
    was imported, its instructions."""
    if text := _file_of(code).functions.get(code):
        return text
    return repr([(step.opname, _operand(step)) for step in instructions(code) if step.opname != "NOP"])


def written_globals(code: CodeType) -> frozenset[str]:
    """The names that some function of the same file assigns to or changes in place."""
    return _file_of(code).written_globals


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions inside it."""
    return (
        step for each in _nested(code) for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"
    )


def _operand(step: dis.Instruction) -> object:
    if isinstance(step.argval, frozenset):  # whose order differs between processes
        return sorted(map(repr, step.argval))
    return step.argval.co_name if isinstance(step.argval, CodeType) else step.argval


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _file_of(code: CodeType) -> _File:
    linecache.checkcache(code.co_filename)
    return _parse("".join(linecache.getlines(code.co_filename)))


@lru_cache(maxsize=256)
def _parse(source: str) -> _File:
    try:
        tree = ast.parse(source)
        compiled = compile(tree, "", "exec", dont_inherit=True)
    except SyntaxError:  # half edited, or a notebook's cell
        return _File({}, frozenset())
    codes = {(each.co_name, each.co_firstlineno): each for each in _nested(compiled)}
    definitions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    for node in definitions:
        node.body = [each for each in node.body if not _is_bare_text(each)] or [ast.Pass()]
    functions, written = {}, set[str]()
    for node in definitions:
        first_line = min(each.lineno for each in (node, *node.decorator_list))
        if isinstance(node, ast.FunctionDef) and (code := codes.get((node.name, first_line))):
            functions[code] = ast.unparse(node)
            written |= {name for each in ast.walk(node) for name in _written(each)} - set(code.co_varnames)
    return _File(functions, frozenset(written))


def _is_bare_text(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _written(node: ast.AST) -> list[str]:
    match node:
        case ast.Global(names) | ast.Nonlocal(names):
            return names
        case ast.Subscript(ast.Name(name), _, ast.Store()):
            return [name]
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method))) if method in _CHANGING:
            return [name]
        case ast.Attribute(ast.Name(name), "setdefault"):
            return [name]
    return []
