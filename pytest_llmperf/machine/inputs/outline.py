"""A Python file as its top level and its functions, without comments and docstrings."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from pytest_llmperf.machine.source import digest_of

_Definition = ast.FunctionDef | ast.AsyncFunctionDef
# These register a function nowhere, and read nothing of it.
_PLAIN_DECORATOR = re.compile(
    r"(pytest\.)?mark\..*|(\w+\.)*(property|staticmethod|classmethod|abstractmethod|overload|override|final|setter"
    r"|deleter|cached_property|(lru_)?cache|(async)?contextmanager|no_grad|inference_mode|fixture)"
)
_FINDING_ANY_NAME = {"globals", "vars", "dir", "eval", "exec", "getmembers", "attrgetter", "methodcaller"}
_WORD = re.compile(r"\w+")


@dataclass
class Mentions:
    """What some code may refer to."""

    names: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    """The words of its strings."""
    imports: set[str] = field(default_factory=set)
    is_dynamic: bool = False
    """It looks up names that it computes."""

    def add(self, other: "Mentions") -> None:
        self.names |= other.names
        self.texts |= other.texts
        self.imports |= other.imports
        self.is_dynamic |= other.is_dynamic

    def may_use(self, name: str) -> bool:
        return name in self.names or name in self.texts


@dataclass(eq=False)
class Function:
    """A function of a module, or a method."""

    classes: tuple[str, ...]
    node: _Definition
    position: str
    """Its place among the other statements, which matters since a later one may replace it."""

    @cached_property
    def name(self) -> str:
        return ".".join([*self.classes, self.node.name])

    @cached_property
    def lines(self) -> range:
        first = min(each.lineno for each in (self.node, *self.node.decorator_list))
        return range(first, (self.node.end_lineno or first) + 1)

    @cached_property
    def has_effects(self) -> bool:
        """Whether merely defining it may do more than bind its name."""
        node = self.node
        calls = [each for each in node.decorator_list if isinstance(each, ast.Call)]
        decorators = (each.func if isinstance(each, ast.Call) else each for each in node.decorator_list)
        keywords = [keyword for each in calls for keyword in each.keywords]
        values = [*node.args.defaults, *node.args.kw_defaults, *keywords, *(arg for each in calls for arg in each.args)]
        return (
            not all(_PLAIN_DECORATOR.fullmatch(ast.unparse(each)) for each in decorators)
            or any(each.arg in ("autouse", "name") for each in keywords)
            or any(isinstance(each, ast.Call | ast.Name) for value in filter(None, values) for each in ast.walk(value))
        )

    @property
    def head(self) -> list[ast.AST]:
        """What runs when it is defined. A decorator may make a prompt of its docstring."""
        node = self.node
        docstring = node.body[:1] if self.has_effects and ast.get_docstring(node) else []
        return [node.args, *node.decorator_list, *filter(None, [node.returns]), *docstring]

    @cached_property
    def head_digest(self) -> str:
        return _digest([self.name, type(self.node).__name__, *map(ast.dump, self.head)])

    @cached_property
    def digest(self) -> str:
        return _digest([self.head_digest, *map(ast.dump, self._body)])

    @cached_property
    def mentions(self) -> Mentions:
        return _mentions([*self.head, *self._body])

    @cached_property
    def _body(self) -> list[ast.AST]:
        return [_WithoutDocstrings().visit(each) for each in self.node.body if not _is_docstring(each)]


@dataclass(frozen=True)
class Outline:
    top_digest: str
    top_mentions: Mentions
    functions: list[Function]


@cache
def of(path: Path) -> Outline | None:
    """`None` if the file is not valid Python. If it reads docstrings, they count as a part of its top level."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(content := path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    docstrings = list(_docstrings(tree)) if re.search(rb"\b(__doc__|getdoc)\b", content) else []
    functions = list(_taken_out(tree, (), ""))
    heads = [node for each in functions if each.has_effects for node in each.head]
    return Outline(_digest([ast.dump(tree), *docstrings]), _mentions([tree, *heads]), functions)


def _docstrings(tree: ast.Module) -> Iterator[str]:
    for each in ast.walk(tree):
        if isinstance(each, ast.Module | ast.ClassDef | _Definition) and (text := ast.get_docstring(each, clean=False)):
            yield from (getattr(each, "name", ""), text)


def _taken_out(node: ast.AST, classes: tuple[str, ...], position: str) -> Iterator[Function]:
    """Removes the functions from `node` and yields them. What stays behind is the top level."""
    classes = (*classes, node.name) if isinstance(node, ast.ClassDef) else classes
    for name in ("body", "handlers", "cases", "orelse", "finalbody"):
        if isinstance(statements := getattr(node, name, None), list):
            setattr(node, name, kept := list[ast.AST]())
            for each in statements:
                if isinstance(each, _Definition):
                    yield Function(classes, each, f"{position}{name}{len(kept)}")
                elif not _is_docstring(each):
                    yield from _taken_out(each, classes, f"{position}{name}{len(kept)}")
                    kept.append(each)


class _WithoutDocstrings(ast.NodeTransformer):
    """Keeps the docstrings of decorated functions and classes, since a decorator may read them."""

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, _Definition | ast.ClassDef) and not node.decorator_list:
            node.body = [each for each in node.body if not _is_docstring(each)]
        return self.generic_visit(node)


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _mentions(nodes: Iterable[ast.AST]) -> Mentions:
    found, waiting = Mentions(), list(nodes)
    while waiting:
        match node := waiting.pop():
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name):
                found.names.add(name)
            case ast.Constant(value=str(text)):
                found.texts.update(_WORD.findall(text))
            case ast.ImportFrom(module=str(name)) | ast.alias(name=name, asname=None):
                found.imports.update(name.split("."))
            case ast.alias(name=name):
                found.names.update(name.split("."))
            case ast.Assign(targets=[ast.Name(id="__all__")]):
                found.imports |= _mentions([node.value]).texts
                continue
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[owner, key, *_]):
                found.is_dynamic |= not (isinstance(key, ast.Constant) or getattr(owner, "id", "") in ("self", "cls"))
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in _FINDING_ANY_NAME:
                found.is_dynamic |= isinstance(node.func, ast.Name) or name != "eval"  # A model has that method.
        waiting += ast.iter_child_nodes(node)
    return found


def _digest(parts: list[str]) -> str:
    return digest_of(ascii(parts).encode())
