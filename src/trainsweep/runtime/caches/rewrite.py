"""Rewriting a function so that it can skip its first statements, and take their results as kept.

    def __getitem__(self, index, *, _reading_):
        if _reading_.is_hit:
            ...  # the variables that the rest needs, from _reading_.take()
        else:
            ...  # the statements before the first random one
            _reading_.keep(locals(), names)
        ...      # the rest

The call in which the first number is drawn goes through `_reading_` too, to be split in turn.
"""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from trainsweep.errors import Unsupported
from trainsweep.runtime.caches.first_draw import Level

READING = "_reading_"
_PLAIN = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load)
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.Return, ast.Expr)
_MAY_NOT_RUN_ONCE = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(frozen=True)
class Rewritten:
    code: CodeType
    names: list[str]
    """The variables that the first statements assign, and the rest reads."""
    goes_deeper: bool
    _made: dict[Any, Any] = field(default_factory=dict)
    """The last that `of` gave, by its function."""

    def of(self, function: Any) -> Any:
        """The function with this code, and its own globals, closure and defaults."""
        if (made := self._made.get(function)) is None:
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
            closure = tuple(cells[name] for name in self.code.co_freevars)
            self._made.clear()
            made = self._made[function] = FunctionType(
                self.code, function.__globals__, closure=closure
            )
        made.__defaults__, made.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return made


def rewrite(level: Level, called: Level | None) -> Rewritten:
    """Split at the level's line, where it had called `called`. Raises `Unsupported`."""
    code = level.code
    module, function = _definition(code)
    number = max(n for n, own in enumerate(function.body) if not n or own.lineno <= level.line)
    fixed, rest = function.body[:number], function.body[number:]
    names = _names_read(rest)
    statement = _simple_statement(rest[0], level.line)
    call = statement and called and _call_of(statement, level, called)
    if statement and call:
        _route(statement, call)
        names -= _only_for(call, statement, rest)
    if "super" in names:
        names.add(code.co_varnames[0])
    names &= {*code.co_varnames, *code.co_cellvars}
    takes = "".join(f"\n  if {name!r} in _kept_: {name} = _kept_[{name!r}]" for name in names)
    keeps = f"{READING}.keep(locals(), {sorted(names)}, {not call})"
    choice = _parsed(
        f"if not {READING}.is_hit: {keeps}\nelse:\n  _kept_ = {READING}.take(){takes}", rest[0]
    )
    choice.body[:0] = fixed
    function.body = [choice, *rest]
    function.args.kwonlyargs.append(ast.arg(READING))
    function.args.kw_defaults.append(None)
    whole = compile(ast.fix_missing_locations(module), code.co_filename, "exec", dont_inherit=True)
    made = next(own for own in _codes(whole) if READING in own.co_varnames)
    nodes = (node for own in fixed for node in ast.walk(own) if isinstance(node, ast.Name))
    assigned = {node.id for node in nodes if isinstance(node.ctx, ast.Store)}
    return Rewritten(made, sorted(names & assigned), bool(call))


def _definition(code: CodeType) -> tuple[ast.Module, ast.FunctionDef]:
    """Its module's tree and its own, if the file still holds the code that runs."""
    source = "".join(linecache.getlines(code.co_filename))
    module = ast.parse(source)
    is_current = code in _codes(compile(source, code.co_filename, "exec", dont_inherit=True))
    for node in ast.walk(module) if is_current and not code.co_flags & _SUSPENDS else ():
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = [*node.decorator_list, node][0]
            if first.lineno == code.co_firstlineno:  # type: ignore[attr-defined]
                return module, node
    raise Unsupported(f"The source of {code.co_name} is not at hand.")


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _codes(inner)


def _parsed(text: str, at: ast.AST) -> Any:
    """The text's statement, with the other node's line for tracebacks and profiles."""
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return statement


def _names_read(nodes: Any, but: ast.AST | None = None) -> set[str]:
    found = set()
    for node in (node for node in nodes if node is not but):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
        found |= _names_read(ast.iter_child_nodes(node), but)
    return found


def _simple_statement(statement: ast.stmt, line: int) -> ast.stmt | None:
    """The one on this line, if nothing but an `if` is around it."""
    if not isinstance(statement, ast.If):
        return statement if isinstance(statement, _SIMPLE) else None
    inside = [own for own in (*statement.body, *statement.orelse) if own.lineno <= line]
    return _simple_statement(inside[-1], line) if inside else None


def _call_of(statement: ast.stmt, level: Level, called: Level) -> Any:
    """The statement's one call or subscript that runs `called`."""
    nodes = list(ast.walk(statement))
    if any(isinstance(node, (*_MAY_NOT_RUN_ONCE, ast.NamedExpr)) for node in nodes):
        return None

    def runs_it(node: ast.AST) -> bool:
        if isinstance(node, ast.Subscript) and called.code.co_name == "__getitem__":
            is_plain = isinstance(node.ctx, ast.Load) and not isinstance(
                node.slice, (ast.Slice, ast.Tuple)
            )
            return is_plain and _value(node.value, level) is called.owner
        if not isinstance(node, ast.Call):
            return False
        callee = _value(node.func, level)
        is_named = getattr(node.func, "attr", None) == called.code.co_name
        is_owner = callee is not None and callee is called.owner
        return is_named or is_owner or getattr(callee, "__code__", None) is called.code

    found = list(filter(runs_it, nodes))
    return found[0] if len(found) == 1 else None


def _value(node: ast.expr, level: Level) -> Any:
    """That of an expression which calls nothing, or else None."""
    if not all(isinstance(part, _PLAIN) for part in ast.walk(node)):
        return None
    try:
        return eval(ast.unparse(node), {}, level.scope)
    except Exception:
        return None


def _route(statement: ast.stmt, call: Any) -> None:
    """Put in the call's place a choice between making it, and resuming it."""
    is_item = isinstance(call, ast.Subscript)
    callee = ast.Attribute(call.value, "__getitem__", ast.Load()) if is_item else call.func
    text = f"{READING}.resume() if {READING}.is_hit else {READING}.enter()()"
    choice = _parsed(text, call).value
    choice.body.args = choice.orelse.func.args = [callee]
    choice.orelse.args = [call.slice] if is_item else call.args
    choice.orelse.keywords = [] if is_item else call.keywords
    call.routed = choice.orelse

    class Swap(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            return choice if node is call else self.generic_visit(node)

    Swap().visit(statement)


def _only_for(call: Any, statement: ast.stmt, rest: list[ast.stmt]) -> set[str]:
    """The variables that only the call's arguments read. Keeping those would waste memory."""
    given = _names_read([call.routed]) - _names_read(rest[:1], call.routed)
    targets = getattr(statement, "targets", ())
    overwritten = {target.id for target in targets if isinstance(target, ast.Name)}
    return given - (_names_read(rest[1:]) - overwritten)
