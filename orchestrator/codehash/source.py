"""What a file's functions say, whatever their comments, docstrings and layout."""

import ast
import dis
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_CHANGING = {"append", "add", "extend", "update", "setdefault", "pop", "clear"}


@dataclass(frozen=True)
class Function:
    text: str
    #: The globals, closures and class attributes that it assigns to, or changes in place.
    writes: frozenset[str] = frozenset()


@dataclass(frozen=True)
class File:
    functions: dict[CodeType, Function] = field(default_factory=dict)
    #: The assignments at the top of the file and of its classes.
    assignments: tuple[ast.stmt, ...] = ()

    def function(self, code: CodeType) -> Function:
        """The function's source, which is the same under every Python.

        If it has none, or has been edited since it was imported, its instructions stand in.
        """
        if code in self.functions:
            return self.functions[code]
        shape = _shape(code)  # a comment above it may have moved it to other lines
        namesakes = (other for other in self.functions if other.co_qualname == code.co_qualname)
        return next((self.functions[other] for other in namesakes if _shape(other) == shape), Function(shape))

    def writes(self, name: str) -> bool:
        return any(name in function.writes for function in self.functions.values())

    def assignments_of(self, name: str) -> list[str]:
        def stores(node: ast.AST) -> bool:
            return isinstance(node, ast.Name) and node.id == name

        return [ast.unparse(line) for line in self.assignments if any(map(stores, ast.walk(line)))]


def read_file(path: str) -> File:
    linecache.checkcache(path)
    return _parse("".join(linecache.getlines(path)))


@dataclass(frozen=True)
class Uses:
    globals: frozenset[str]
    attributes: frozenset[str]
    #: The modules that it may import, as written. What `from` takes out of one may be a module too.
    imports: tuple[str, ...]


@lru_cache(maxsize=4096)
def uses(code: CodeType) -> Uses:
    steps, imports = list(_instructions(code)), []
    for level, items, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            name = "." * level.argval + step.argval
            prefix = f"{name}." if step.argval else name
            imports += [*(prefix + item for item in items.argval or ()), name]
    return Uses(
        frozenset(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")),
        frozenset(step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")),
        tuple(imports),
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of a function, and of the functions inside it."""
    return (
        step for part in _nested(code) for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"
    )


def _shape(code: CodeType) -> str:
    steps = [(step.opname, _operand(step)) for step in _instructions(code) if step.opname != "NOP"]
    # Python 3.11 does not show the names of keyword arguments among the instructions.
    return repr(
        [steps, [item for inner in _nested(code) for item in inner.co_consts if isinstance(item, tuple)]]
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


@lru_cache(maxsize=256)
def _parse(source: str) -> File:
    try:
        tree = ast.parse(source)
        compiled = compile(tree, "", "exec", dont_inherit=True)
    except SyntaxError:  # half edited, or a notebook's cell
        return File()
    codes = {(code.co_name, code.co_firstlineno): code for code in _nested(compiled)}
    definitions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    for node in definitions:
        node.body = [line for line in node.body if not _is_bare_text(line)] or [ast.Pass()]
    functions, statements = {}, list(tree.body)
    for node in definitions:
        first_line = min(line.lineno for line in (node, *node.decorator_list))
        if isinstance(node, ast.ClassDef):
            statements += node.body
        elif code := codes.get((node.name, first_line)):
            written = {name for child in ast.walk(node) for name in _written(child, code.co_varnames)}
            functions[code] = Function(ast.unparse(node), frozenset(written))
    return File(functions, tuple(line for line in statements if isinstance(line, ast.Assign | ast.AnnAssign)))


def _is_bare_text(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _written(node: ast.AST, local_names: tuple[str, ...]) -> list[str]:
    match node:
        case ast.Global(names) | ast.Nonlocal(names):
            return names
        case ast.Attribute(ast.Name(owner), name, ast.Store()) if owner == "cls" or owner not in local_names:
            return [name]
        case ast.Subscript(target, _, ast.Store()) | ast.Attribute(target, "setdefault"):
            pass
        case ast.Expr(ast.Call(ast.Attribute(target, method))) if method in _CHANGING:
            pass
        case _:
            return []
    if isinstance(target, ast.Name) and target.id not in local_names:
        return [target.id]
    return [target.attr] if isinstance(target, ast.Attribute) else []
