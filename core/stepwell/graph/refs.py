"""Field references, and the guards that users build from them."""

from typing import Any, NoReturn, TypeVar, cast

from stepwell.errors import InvalidArgument

S = TypeVar("S")


class Condition:
    """Anything that can stand in `when=`."""

    __slots__ = ()

    def __and__(self, other: object) -> "Guard":
        return Guard("and", self, _condition(other))

    def __or__(self, other: object) -> "Guard":
        return Guard("or", self, _condition(other))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Guard":
        return Guard("not", self)

    def _refuse(self, *_: object) -> NoReturn:
        raise InvalidArgument(
            "a guard only compares fields, each comparison in its own parentheses; "
            "to compute, decide in a node and return Route"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __mod__ = _refuse

    def __bool__(self) -> NoReturn:
        raise InvalidArgument(
            "a guard has no truth value until a run reads it: write &, | and ~ for "
            "`and`, `or` and `not`, and do not use it with `if`, `in` or in a chained comparison"
        )


def _condition(operand: object) -> Condition:
    if not isinstance(operand, Condition):
        raise InvalidArgument(
            f"& and | join guards, not {operand!r}: put each comparison in parentheses"
        )
    return operand


class Guard(Condition):
    __slots__ = ("operands", "operator")

    def __init__(self, operator: str, *operands: object) -> None:
        self.operator, self.operands = operator, operands

    __lt__ = __le__ = __gt__ = __ge__ = Condition._refuse


class Ref(Condition):
    """A path into a state. Its own attribute is named so that no field can hide it."""

    __slots__ = ("__target",)

    def __init__(self, root: type, path: tuple[Any, ...] = ()) -> None:
        self.__target = root, path

    def __getattr__(self, name: str) -> "Ref":
        if name.startswith("__") or name == "_Ref__target":
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: object) -> "Ref":
        root, path = self.__target
        return Ref(root, (*path, key))

    # Otherwise `__getitem__` would make `x in F.items` loop for ever.
    def __iter__(self) -> NoReturn:
        raise InvalidArgument(f"a guard cannot look through {self!r}: decide in a node, with Route")

    def __call__(self, *_: object) -> Guard:
        root, path = self.__target
        if not path or path[-1] not in ("exists", "changed"):
            raise InvalidArgument(f"a guard cannot call {self!r}: decide in a node, with Route")
        return Guard(path[-1], Ref(root, path[:-1]))

    def __eq__(self, other: object) -> Guard:  # type: ignore[override]
        return Guard("==", self, other)

    def __ne__(self, other: object) -> Guard:  # type: ignore[override]
        return Guard("!=", self, other)

    def __lt__(self, other: object) -> Guard:
        return Guard("<", self, other)

    def __le__(self, other: object) -> Guard:
        return Guard("<=", self, other)

    def __gt__(self, other: object) -> Guard:
        return Guard(">", self, other)

    def __ge__(self, other: object) -> Guard:
        return Guard(">=", self, other)

    __hash__ = object.__hash__
    __len__ = Condition._refuse

    def __repr__(self) -> str:
        root, path = self.__target
        return ".".join(map(str, [root.__name__, *path]))


def target(ref: Ref) -> tuple[type, tuple[Any, ...]]:
    """The class that `ref` starts from, and its path."""
    return ref._Ref__target  # type: ignore[return-value]


def field_name(field: object) -> str:
    """The name of a whole field, given as a reference or a string."""
    if isinstance(field, str):
        return field
    if isinstance(field, Ref) and len(path := target(field)[1]) == 1:
        return str(path[0])
    raise InvalidArgument(f"expected a whole field, as F.name or 'name', not {field!r}")


def refs(state: type[S]) -> S:
    """References to the fields of `state`, for guards and `into=`.

    To a type checker the result is an instance of `state`, so it finds misspelt fields.
    """
    if not isinstance(state, type):
        raise InvalidArgument(f"refs() takes the state's class, not {state!r}")
    return cast(S, Ref(state))


def exists(field: object) -> bool:
    """A guard: the field is present and not `None`. Also written `F.name.exists()`."""
    return cast(bool, Guard("exists", field))


def changed(field: object) -> bool:
    """A guard: the update being routed changed the field. Also written `F.name.changed()`."""
    return cast(bool, Guard("changed", field))
